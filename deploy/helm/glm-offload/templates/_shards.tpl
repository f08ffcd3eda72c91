{{/* The layers that a list such as "0-2,5" names, as JSON. Takes the list as text. */}}
{{- define "glm-offload.parseLayers" -}}
{{- $text := . -}}
{{- $layers := list -}}
{{- range $item := splitList "," (ternary "0-1023" $text (eq $text "all")) -}}
  {{- $ends := regexFindAll "[0-9]+" $item -1 -}}
  {{- if or (not (regexMatch "^ *[0-9]{1,4} *(- *[0-9]{1,4} *)?$" $item)) (gt (atoi (first $ends)) (atoi (last $ends))) -}}
    {{- fail (printf "shards has the layers %q; expected numbers and ascending ranges, such as 0-20 or 0,2" $text) -}}
  {{- else if gt (atoi (last $ends)) 1023 -}}
    {{- fail (printf "shards has the layers %q, but no model has a layer beyond 1023" $text) -}}
  {{- end -}}
  {{- $layers = concat $layers (untilStep (atoi (first $ends)) (int (add1 (atoi (last $ends)))) 1) -}}
{{- end -}}
{{- toJson $layers -}}
{{- end -}}

{{/* Layers as ascending ranges, the way that the server writes them. Takes a dict with them as keys. */}}
{{- define "glm-offload.formatLayers" -}}
{{- $layers := . -}}
{{- $text := "" -}}
{{- range $layer := until 1024 -}}
  {{- if not (hasKey $layers (toString $layer)) -}}
  {{- else if not (hasKey $layers (toString (sub $layer 1))) -}}
    {{- $text = printf "%s,%d" $text $layer -}}
  {{- else if not (hasKey $layers (toString (add1 $layer))) -}}
    {{- $text = printf "%s-%d" $text $layer -}}
  {{- end -}}
{{- end -}}
{{- trimPrefix "," $text -}}
{{- end -}}

{{/*
What differs between the release's Deployments, as a JSON list. Each entry has a name, a selector, layers,
series (the PromQL labels of its metrics) and the values that a shard may override. An entry of
.Values.shards also has "sharded", and weightsMiB and downloadMiB if those are known.

A release without shards is one entry. Its name and selector must stay as they are, or it cannot be upgraded.
*/}}
{{- define "glm-offload.shards" -}}
{{- $whole := pick .Values "replicas" "autoscaling" "resources" "nodeSelector" -}}
{{- $_ := set $whole "name" (include "glm-offload.name" .) -}}
{{- $_ = set $whole "selector" (include "glm-offload.selector" . | fromYaml) -}}
{{- $_ = set $whole "series" (include "glm-offload.series" .) -}}
{{- $_ = set $whole "layers" (join "," .Values.layers) -}}
{{- if and .Values.shards $whole.layers -}}
  {{- fail "set either shards or layers, since each shard has its own layers" -}}
{{- end -}}
{{- $shards := list -}}
{{- $owners := dict -}}
{{- range $entry := .Values.shards -}}
  {{- if not (kindIs "map" $entry) }}{{ $entry = dict "layers" $entry }}{{ end -}}
  {{- $text := join "," $entry.layers -}}
  {{- $own := dict -}}
  {{- range $layer := include "glm-offload.parseLayers" $text | fromJsonArray | toStrings -}}
    {{- if hasKey $owners $layer -}}
      {{- fail (printf "the shards %q and %q overlap at layer %s; for more copies of a shard, set its replicas" (get $owners $layer) $text $layer) -}}
    {{- end -}}
    {{- $_ = set $own $layer $text -}}
  {{- end -}}
  {{- $owners = merge $owners $own -}}
  {{- $layers := ternary $text (include "glm-offload.formatLayers" $own) (eq $text "all") -}}

  {{- /* Named for its layers and not its place, so that a Service never mixes pods with different layers. */ -}}
  {{- $id := $layers -}}
  {{- if contains "," $layers -}}
    {{- $id = printf "%s-%s-%s" (regexFind "^[0-9]+" $layers) (regexFind "[0-9]+$" $layers) (sha256sum $layers | trunc 6) -}}
  {{- end -}}
  {{- $suffix := print "-layers-" $id -}}

  {{- $shard := mergeOverwrite (deepCopy $whole) (omit $entry "layers" "weightsGiB" "downloadGiB" | deepCopy) (dict
        "sharded" true
        "layers" $layers
        "name" (print (trunc (int (sub 54 (len $suffix))) $whole.name | trimSuffix "-") $suffix)
        "selector" (dict "glm-offload/shard" $id)
        "series" (printf "%s, shard=%q" $whole.series $layers)) -}}
  {{- with $entry.weightsGiB }}{{ $_ = set $shard "weightsMiB" (mulf . 1024 | ceil) }}{{ end -}}
  {{- with $entry.downloadGiB | default $entry.weightsGiB }}{{ $_ = set $shard "downloadMiB" (mulf . 1024 | ceil) }}{{ end -}}
  {{- if and (hasKey $entry "replicas") $shard.autoscaling.enabled -}}
    {{- fail (printf "the shard %q has replicas, but is autoscaled; set its autoscaling.minReplicas, or its autoscaling.enabled to false" $text) -}}
  {{- end -}}
  {{- $shards = append $shards $shard -}}
{{- end -}}
{{- $shards | default (list $whole) | toJson -}}
{{- end -}}

{{/* Not empty if any Deployment has an autoscaler. */}}
{{- define "glm-offload.autoscaled" -}}
{{- range include "glm-offload.shards" . | fromJsonArray }}{{ if .autoscaling.enabled }}true{{ end }}{{ end -}}
{{- end -}}

{{/* Not empty if the weights are in the pod's memory and their size was not given. Takes root and shard. */}}
{{- define "glm-offload.unsized" -}}
{{- if and (eq .root.Values.device "cpu") .shard.sharded (not .shard.weightsMiB) (not (dig "resources" "limits" "memory" "" .shard)) -}}
true
{{- end -}}
{{- end -}}

{{/* Takes root and shard. The memory is the server's own bound: see docs/overload.md. */}}
{{- define "glm-offload.resources" -}}
{{- $values := .root.Values -}}
{{- $memory := $values.memory -}}
{{- $resources := dict "requests" dict "limits" dict -}}
{{- $base := 2048 -}}
{{- if eq $values.device "cuda" -}}
  {{- $_ := set $resources.limits $values.gpuResource 1 -}}
{{- else -}}
  {{- /* Any shard may have expert layers. */ -}}
  {{- $base = add (.shard.sharded | empty | ternary 256 512) (.shard.weightsMiB | default $memory.weightsMiB) -}}
{{- end -}}
{{- $bound := printf "%dMi" (add $memory.queueMiB (mul 2 $memory.transportMiB) $memory.sharedMiB $base) -}}
{{- /* A guessed limit would stop the shard from loading. Kubernetes takes a missing request from the limit. */ -}}
{{- $_ := set (include "glm-offload.unsized" . | empty | ternary $resources.limits $resources.requests) "memory" $bound -}}

{{- /* The kubelet evicts a pod that fills the node's disk, so the scheduler must know of the download. */ -}}
{{- $downloads := not (regexMatch "^(/|synthetic:)" $values.model) -}}
{{- $given := dig "resources" "limits" "ephemeral-storage" "" .shard -}}
{{- if and .shard.downloadMiB $downloads (not $values.weights.cacheVolume) (not $given) -}}
  {{- $_ = set $resources.requests "ephemeral-storage" (printf "%dMi" (add .shard.downloadMiB 1024)) -}}
{{- end -}}
{{- toYaml (mergeOverwrite $resources (.shard.resources | default dict)) -}}
{{- end -}}
