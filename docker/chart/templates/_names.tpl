{{- define "shardfeed.name" -}}
{{ .Release.Name }}{{ if not (contains "shardfeed" .Release.Name) }}-shardfeed{{ end }}
{{- end }}

{{- define "shardfeed.selector" -}}
{{ dict "app.kubernetes.io/name" "shardfeed" "app.kubernetes.io/instance" .Release.Name | toJson }}
{{- end }}

{{- define "shardfeed.metadata" -}}
name: {{ include "shardfeed.name" . | toJson }}
namespace: {{ toJson .Release.Namespace }}
labels: {{ include "shardfeed.selector" . }}
{{- end }}
