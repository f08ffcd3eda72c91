{{/* Short enough for "-headless" to follow it in a Service's name. */}}
{{- define "glm-offload.name" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | replace "." "-" | trunc 54 | trimSuffix "-" -}}
{{- end -}}

{{- define "glm-offload.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* The name, namespace and labels of an object. Takes root, and optionally shard, suffix and labels. */}}
{{- define "glm-offload.metadata" -}}
{{- $shard := .shard | default dict -}}
{{- $labels := merge (include "glm-offload.selector" .root | fromYaml) ($shard.selector | default dict) -}}
{{- $_ := set $labels "app.kubernetes.io/version" .root.Chart.AppVersion -}}
{{- $_ = set $labels "app.kubernetes.io/managed-by" .root.Release.Service -}}
name: {{ $shard.name | default (include "glm-offload.name" .root) }}{{ .suffix }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "glm-offload.strings" (merge $labels (.labels | default dict)) | nindent 2 }}
{{- end -}}

{{/* Labels and annotations are strings, but --set makes numbers and booleans. */}}
{{- define "glm-offload.strings" -}}
{{- $strings := dict -}}
{{- range $key, $value := . }}{{ $_ := set $strings $key (toString $value) }}{{ end -}}
{{- toYaml $strings -}}
{{- end -}}

{{- define "glm-offload.tokenSecret" -}}
{{- .Values.auth.existingSecret | default (printf "%s-token" (include "glm-offload.name" .)) -}}
{{- end -}}

{{- define "glm-offload.image" -}}
{{- $image := .Values.image -}}
{{- $tag := toString $image.tag | default (print .Chart.AppVersion (ternary "-cpu" "" (eq .Values.device "cpu"))) -}}
{{- $image.repository }}{{ if $image.digest }}@{{ $image.digest }}{{ else }}:{{ $tag }}{{ end -}}
{{- end -}}

{{/*
With an fsGroup the kubelet changes the group and mode of every file on a volume, even one that is
mounted read-only. Only a cache volume needs that, so without one the pod just joins the group.
*/}}
{{- define "glm-offload.podSecurityContext" -}}
{{- $context := .Values.podSecurityContext | default dict -}}
{{- if kindIs "invalid" $context.fsGroup }}{{ $context = omit $context "fsGroup" }}{{ end -}}
{{- if not .Values.weights.cacheVolume -}}
{{- $groups := $context.supplementalGroups | default list -}}
{{- if hasKey $context "fsGroup" }}{{ $groups = append $groups $context.fsGroup | uniq }}{{ end -}}
{{- $context = omit $context "fsGroup" "fsGroupChangePolicy" -}}
{{- if $groups }}{{ $_ := set $context "supplementalGroups" $groups }}{{ end -}}
{{- end -}}
{{- toYaml $context -}}
{{- end -}}

{{/* A volume source, with readOnly set if its kind has that field. The kubelet then leaves it alone. */}}
{{- define "glm-offload.readOnlySource" -}}
{{- $kinds := list
      "persistentVolumeClaim" "csi" "nfs" "iscsi" "fc" "rbd" "cephfs" "glusterfs" "flexVolume"
      "awsElasticBlockStore" "azureDisk" "azureFile" "cinder" "gcePersistentDisk"
      "portworxVolume" "quobyte" "scaleIO" "storageos" -}}
{{- $source := deepCopy . -}}
{{- range $kind, $fields := $source -}}
{{- if and $fields (has $kind $kinds) }}{{ $_ := set $fields "readOnly" true }}{{ end -}}
{{- end -}}
{{- toYaml $source -}}
{{- end -}}

{{/* Selects this release's series. The ServiceMonitor sets the job. */}}
{{- define "glm-offload.series" -}}
namespace="{{ .Release.Namespace }}", job="{{ include "glm-offload.name" . }}"
{{- end -}}

{{/* In microseconds, because the autoscaler rounds every value up to a thousandth. */}}
{{- define "glm-offload.queueMetric" -}}
pod:glm_offload_queue_microseconds:mean1m
{{- end -}}
