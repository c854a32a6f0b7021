{{- if .Values.autoscaling.enabled -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "shardfeed.metadata" . | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "shardfeed.name" . | toJson }}
  {{- with .Values.autoscaling }}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric:
          name: {{ toJson .metric }}
        target:
          type: AverageValue
          averageValue: {{ mul .waitPercent 10 }}m
  behavior: {{ toJson .behavior }}
  {{- end }}
{{- end }}
