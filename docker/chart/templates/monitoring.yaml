{{- $monitoring := .Values.monitoring | default dict }}
{{- if and $monitoring.alerts (not $monitoring.podMonitor) }}
  {{- fail "monitoring.alerts needs monitoring.podMonitor" }}
{{- end }}
{{- $name := include "shardfeed.name" . }}
{{- $labels := merge (include "shardfeed.selector" . | fromJson) ($monitoring.labels | default dict) }}
{{- $metadata := dict "name" $name "namespace" .Release.Namespace "labels" $labels }}
{{- $job := printf "%s/%s" .Release.Namespace $name }}
{{- if $monitoring.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ toJson $metadata }}
spec:
  selector:
    matchLabels: {{ include "shardfeed.selector" . }}
  podMetricsEndpoints:
    - port: admin
      path: /metrics
      # The alerts find this release's series by their job.
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ toJson $job }}}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ toJson $metadata }}
spec:
  {{- .Files.Get "alerts.yaml" | replace "JOB" $job | nindent 2 }}
{{- end }}
