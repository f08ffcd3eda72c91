{{- range $shard := include "glm-offload.shards" . | fromJsonArray }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "glm-offload.metadata" (dict "root" $ "shard" $shard) | nindent 2 }}
  {{- with $.Values.service.annotations }}
  annotations:
    {{- include "glm-offload.strings" . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $.Values.service.type }}
  selector:
    {{- toYaml $shard.selector | nindent 4 }}
  # Not the HTTP port: it takes no credentials, and this Service may face outwards.
  ports:
    - name: grpc
      port: 50051
      targetPort: grpc
      appProtocol: {{ if $.Values.tls.existingSecret }}tls{{ else }}grpc{{ end }}
---
# Resolves to every ready pod, so that a client can spread single calls over them.
apiVersion: v1
kind: Service
metadata:
  {{- include "glm-offload.metadata" (dict "root" $ "shard" $shard "suffix" "-headless" "labels" (dict "app.kubernetes.io/component" "headless")) | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- toYaml $shard.selector | nindent 4 }}
  ports:
    - name: grpc
      port: 50051
      targetPort: grpc
      appProtocol: {{ if $.Values.tls.existingSecret }}tls{{ else }}grpc{{ end }}
    - name: http
      port: 9464
      targetPort: http
{{- end }}
