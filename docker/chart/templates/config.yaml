apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "shardfeed.metadata" . | nindent 2 }}
data:
  shardfeed.toml: {{ required "there is nothing to serve; pass --set-file config=shardfeed.toml" .Values.config | toJson }}
