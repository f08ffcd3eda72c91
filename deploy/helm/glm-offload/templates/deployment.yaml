{{- $values := .Values -}}
{{- range $shard := include "glm-offload.shards" . | fromJsonArray }}
{{- $context := dict "root" $ "shard" $shard }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "glm-offload.metadata" $context | nindent 2 }}
spec:
  {{- if not $shard.autoscaling.enabled }}
  replicas: {{ $shard.replicas | int }}
  {{- end }}
  # Lets callers' DNS caches learn of a new pod before an old one goes.
  minReadySeconds: 30
  {{- /* A minute more for each GiB, which is a download at 17 MiB/s. */}}
  progressDeadlineSeconds: {{ add $values.progressDeadlineSeconds (div (mul 60 $shard.weightsMiB) 1024) }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      {{- toYaml $values.rollingUpdate | nindent 6 }}
  selector:
    matchLabels:
      {{- toYaml $shard.selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "glm-offload.strings" (merge dict $shard.selector $values.podLabels) | nindent 8 }}
      {{- with $values.podAnnotations }}
      annotations:
        {{- include "glm-offload.strings" . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      # Kubernetes would add GLM_OFFLOAD_* variables for Services of that name.
      enableServiceLinks: false
      # The server is gone within 5 s of the drain's end; 5 more are to spare.
      terminationGracePeriodSeconds: {{ add $values.shutdown.delaySeconds $values.shutdown.drainSeconds 10 }}
      securityContext:
        {{- include "glm-offload.podSecurityContext" $ | nindent 8 }}
      {{- range $key, $value := merge (pick $shard "nodeSelector") (pick $values "serviceAccountName" "runtimeClassName" "priorityClassName" "affinity") }}
      {{- if $value }}
      {{ $key }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      {{- with $values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- $tolerations := $values.tolerations }}
      {{- if eq $values.device "cuda" }}
      {{- $tolerations = append $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule") }}
      {{- end }}
      {{- with $tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        {{- with $values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- /* The scheduler cannot tell that two shards of unknown size overfill a node. */}}
              {{- if include "glm-offload.unsized" $context }}
              {{- include "glm-offload.selector" $ | nindent 14 }}
              {{- else }}
              {{- toYaml $shard.selector | nindent 14 }}
              {{- end }}
        {{- end }}
      containers:
        - name: server
          image: {{ include "glm-offload.image" $ | quote }}
          imagePullPolicy: {{ $values.image.pullPolicy }}
          args:
            - {{ print "--model=" $values.model | quote }}
            - {{ print "--revision=" $values.revision | quote }}
            {{- with $shard.layers }}
            - {{ print "--layers=" . | quote }}
            {{- end }}
            - --device={{ $values.device }}
            # Both families, or IPv4 alone on a node without IPv6.
            - "--listen=[::]:50051"
            - "--http_listen=[::]:9464"
            - --max_queue_mib={{ $values.memory.queueMiB | int }}
            - --max_transport_mib={{ $values.memory.transportMiB | int }}
            - --max_request_mib={{ $values.memory.requestMiB | int }}
            - --max_shared_mib={{ $values.memory.sharedMiB | int }}
            - --shutdown_delay={{ $values.shutdown.delaySeconds | int }}s
            - --drain_timeout={{ $values.shutdown.drainSeconds | int }}s
            - --log_format={{ $values.logFormat }}
            {{- if $values.auth.enabled }}
            - --auth_token_file=/auth/token
            {{- end }}
            {{- if $values.tls.existingSecret }}
            - --tls_cert_file=/tls/tls.crt
            - --tls_key_file=/tls/tls.key
            {{- end }}
            {{- if $values.tls.clientCaSecret }}
            - --tls_client_ca_file=/client-ca/ca.crt
            {{- else if not $values.auth.enabled }}
            - --allow_unauthenticated
            {{- end }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: HF_HOME
              value: /cache
            {{- if $values.auth.enabled }}
            # For glm-offload, when it is run inside the pod.
            - name: GLM_OFFLOAD_TOKEN_FILE
              value: /auth/token
            {{- end }}
            {{- with $values.weights.hubTokenSecret }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: token}
            {{- end }}
            {{- with $values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 9464}
          # /healthz answers while the model loads, so no download is too long for these two.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          resources:
            {{- include "glm-offload.resources" $context | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # Shows why the server would not start in "kubectl describe".
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: cache, mountPath: /cache}
            {{- if $values.auth.enabled }}
            # A whole folder, since the kubelet does not update a subPath.
            - {name: auth, mountPath: /auth, readOnly: true}
            {{- end }}
            {{- if $values.weights.volume }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
            {{- if $values.tls.existingSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- if $values.tls.clientCaSecret }}
            - {name: client-ca, mountPath: /client-ca, readOnly: true}
            {{- end }}
      volumes:
        - name: cache
          {{- $values.weights.cacheVolume | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        {{- if $values.auth.enabled }}
        - name: auth
          secret:
            secretName: {{ include "glm-offload.tokenSecret" $ | quote }}
            items: [{key: token, path: token}]
        {{- end }}
        {{- with $values.weights.volume }}
        - name: models
          {{- include "glm-offload.readOnlySource" . | nindent 10 }}
        {{- end }}
        {{- with $values.tls.existingSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with $values.tls.clientCaSecret }}
        - name: client-ca
          secret:
            secretName: {{ quote . }}
            # Not the authority's private key, which such Secrets often hold too.
            items: [{key: ca.crt, path: ca.crt}]
        {{- end }}
{{- end }}
