{{- /* Mistakes that would otherwise show only in a running pod, or never. */ -}}
{{- $values := .Values -}}
{{- if not $values.model -}}
{{- fail "model is required, for example --set model=zai-org/GLM-4.5" -}}
{{- end -}}
{{- if and (hasPrefix "/models" $values.model) (not $values.weights.volume) -}}
{{- fail "a model under /models needs weights.volume" -}}
{{- end -}}
{{- if and $values.weights.volume (hasKey (include "glm-offload.podSecurityContext" . | fromYaml) "fsGroup") -}}
{{- $remedy := "so the kubelet would change the owner and mode of its files. Drop weights.cacheVolume, which a model under /models does not use, or set podSecurityContext.fsGroup to null" -}}
{{- $models := include "glm-offload.readOnlySource" $values.weights.volume | fromYaml -}}
{{- $cache := include "glm-offload.readOnlySource" $values.weights.cacheVolume | fromYaml -}}
{{- /* The kubelet never changes the first three kinds, and the rest are the pod's own copies. */ -}}
{{- range $kind, $fields := omit $models "hostPath" "nfs" "image" "ephemeral" "emptyDir" "configMap" "secret" "projected" "gitRepo" -}}
{{- if not $fields.readOnly -}}
{{- fail (printf "weights.volume is a %s, which cannot be made read-only, %s" $kind $remedy) -}}
{{- else if deepEqual $fields (get $cache $kind) -}}
{{- fail (printf "weights.volume is also the cache, %s" $remedy) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- if and $values.tls.clientCaSecret (not $values.tls.existingSecret) -}}
{{- fail "tls.clientCaSecret needs tls.existingSecret" -}}
{{- end -}}
{{- if and $values.auth.existingSecret (not $values.auth.enabled) -}}
{{- fail "auth.existingSecret needs auth.enabled" -}}
{{- end -}}
{{- with $values.auth.token -}}
{{- if or $values.auth.existingSecret (not $values.auth.enabled) -}}
{{- fail "auth.token needs auth.enabled, and no auth.existingSecret" -}}
{{- end -}}
{{- /* Running pods would keep their old tokens, and hide the mistake until one restarts. */ -}}
{{- $tokens := 0 -}}
{{- range $index, $line := splitList "\n" (replace "\ufeff" "" .) -}}
{{- if not (regexMatch "^(#|$)" (trim $line)) -}}
{{- $tokens = add1 $tokens -}}
{{- if not (regexMatch `^(\S+[ \t]+)?[!"$-~][!-~]*$` (trim $line)) -}}
{{- fail (printf "line %d of auth.token is not a token in ASCII, optionally after a name and a space" (add1 $index)) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- if not $tokens }}{{ fail "auth.token holds no token" }}{{ end -}}
{{- end -}}
{{- if and (or (include "glm-offload.autoscaled" .) $values.prometheusRule.enabled) (not $values.serviceMonitor.enabled) -}}
{{- fail "autoscaling and prometheusRule need serviceMonitor.enabled" -}}
{{- end -}}
{{- if lt (int $values.memory.transportMiB) (mul 2 $values.memory.requestMiB) -}}
{{- fail "memory.transportMiB must be at least twice memory.requestMiB" -}}
{{- end -}}
{{- $derivedFrom := dict
      "max_queue_mib" "memory.queueMiB" "max_transport_mib" "memory.transportMiB"
      "max_request_mib" "memory.requestMiB" "max_shared_mib" "memory.sharedMiB"
      "shutdown_delay" "shutdown.delaySeconds" "drain_timeout" "shutdown.drainSeconds" "device" "device" -}}
{{- range $argument := $values.extraArgs -}}
{{- if and $values.shards (regexMatch "^--layers(=|$)" $argument) -}}
{{- fail "set either shards or --layers in extraArgs, since each shard has its own layers" -}}
{{- end -}}
{{- with get $derivedFrom (regexFind "[a-z_]+" $argument) -}}
{{- fail (printf "set %s in place of %s in extraArgs, since the pod's resources and grace period follow from it" . $argument) -}}
{{- end -}}
{{- end -}}
