{{- $token := .Values.token.secret }}
{{- $tls := .Values.tls.secret }}
{{- $clientCa := .Values.clientCa.secret }}
{{- $clients := (.Values.clients).secret }}
{{- if not (or $token $clients $clientCa .Values.insecure) }}
  {{- fail "anyone who can reach the pods could read the data; set token.secret, clients.secret or clientCa.secret, or insecure=true if the network is trusted" }}
{{- end }}
{{- if and $clientCa (not $tls) }}
  {{- fail "clientCa.secret needs tls.secret" }}
{{- end }}
{{- $cacheGi := int .Values.cache.sizeGi }}
{{- $grace := int .Values.graceSeconds }}
{{- /* A variable rather than a flag, because an image of release 0.1 would refuse the flag. */}}
{{- $env := .Values.env | default list }}
{{- if and .Values.required (not (contains "\"SHARDFEED_REQUIRED\"" (toJson $env))) }}
  {{- $env = append $env (dict "name" "SHARDFEED_REQUIRED" "value" "true") }}
{{- end }}
{{- $annotations := deepCopy (.Values.podAnnotations | default dict) }}
{{- if not .Values.reload }}
  {{- $_ := set $annotations "checksum/config" (sha256sum .Values.config) }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "shardfeed.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- else }}
  {{- with include "shardfeed.replicasToKeep" . }}
  replicas: {{ . }}
  {{- end }}
  {{- end }}
  minReadySeconds: {{ int .Values.minReadySeconds }}
  {{- with .Values.strategy }}
  strategy: {{ toJson . }}
  {{- end }}
  selector:
    matchLabels: {{ include "shardfeed.selector" . }}
  template:
    metadata:
      labels: {{ merge (include "shardfeed.selector" . | fromJson) (.Values.podLabels | default dict) | toJson }}
      annotations: {{ toJson $annotations }}
    spec:
      # Other Services could otherwise set variables that start with SHARDFEED_.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add $grace 5 }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      {{- range $key := list "imagePullSecrets" "serviceAccountName" "priorityClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: shardfeed
          image: {{ required "set image to one that you have built from docker/ and pushed" .Values.image | toJson }}
          args:
            - serve
            - --config=/etc/shardfeed/config/shardfeed.toml
            - {{ printf "--listen=%s:7461" .Values.listenHost | toJson }}
            - {{ printf "--admin=%s:7462" .Values.listenHost | toJson }}
            - --grace={{ $grace }}s
            - {{ printf "--log-format=%s" .Values.logFormat | toJson }}
            {{- if $cacheGi }}
            - --cache-dir=/var/cache/shardfeed
            - --cache-size={{ mul $cacheGi 921 }}MiB
            {{- else if not (regexMatch "cache_dir|SHARDFEED_CACHE_DIR" (print .Values.config .Values.env)) }}
            # The default folder is in /tmp. A cache there would outgrow tmpSize and get the pod evicted.
            - --cache-dir=none
            {{- end }}
            {{- if $token }}
            - --token-file=/etc/shardfeed/token/token
            {{- end }}
            {{- if $tls }}
            - --tls-cert=/etc/shardfeed/tls/tls.crt
            - --tls-key=/etc/shardfeed/tls/tls.key
            {{- end }}
            {{- if $clientCa }}
            - --tls-client-ca=/etc/shardfeed/client-ca/ca.crt
            {{- end }}
            {{- if .Values.insecure }}
            - --insecure
            {{- end }}
          {{- with $env }}
          env: {{ toJson . }}
          {{- end }}
          {{- range $key := list "envFrom" "resources" }}
          {{- with get $.Values $key }}
          {{ $key }}: {{ toJson . }}
          {{- end }}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 7461}
            - {name: admin, containerPort: 7462}
          # Kubernetes' gRPC probes may not speak TLS. /healthz does not wait for the datasets, so
          # a build may take as long as it needs. Workers keep the CPUs busy, hence the timeouts.
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # Whole folders: a file mounted by subPath would not follow its Secret.
          volumeMounts:
            - {name: shardfeed-tmp, mountPath: /tmp}
            {{- if $cacheGi }}
            - {name: shardfeed-cache, mountPath: /var/cache/shardfeed}
            {{- end }}
            - {name: shardfeed-config, mountPath: /etc/shardfeed/config, readOnly: true}
            {{- if $token }}
            - {name: shardfeed-token, mountPath: /etc/shardfeed/token, readOnly: true}
            {{- end }}
            {{- if $clients }}
            - {name: shardfeed-clients, mountPath: /etc/shardfeed/clients, readOnly: true}
            {{- end }}
            {{- if $tls }}
            - {name: shardfeed-tls, mountPath: /etc/shardfeed/tls, readOnly: true}
            {{- end }}
            {{- if $clientCa }}
            - {name: shardfeed-client-ca, mountPath: /etc/shardfeed/client-ca, readOnly: true}
            {{- end }}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: shardfeed-tmp
          emptyDir:
            sizeLimit: {{ toJson .Values.tmpSize }}
        {{- if $cacheGi }}
        - name: shardfeed-cache
          {{- with .Values.cache.claim }}
          persistentVolumeClaim:
            claimName: {{ toJson . }}
          {{- else }}
          emptyDir:
            sizeLimit: {{ $cacheGi }}Gi
          {{- end }}
        {{- end }}
        - name: shardfeed-config
          configMap:
            name: {{ include "shardfeed.name" . | toJson }}
        {{- if $token }}
        - name: shardfeed-token
          secret:
            secretName: {{ toJson $token }}
            items:
              - {key: {{ toJson .Values.token.key }}, path: token}
        {{- end }}
        {{- if $clients }}
        - name: shardfeed-clients
          secret:
            secretName: {{ toJson $clients }}
        {{- end }}
        {{- if $tls }}
        - name: shardfeed-tls
          secret:
            secretName: {{ toJson $tls }}
            items:
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}
        {{- end }}
        {{- if $clientCa }}
        - name: shardfeed-client-ca
          secret:
            secretName: {{ toJson $clientCa }}
            items:
              - {key: {{ toJson .Values.clientCa.key }}, path: ca.crt}
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
