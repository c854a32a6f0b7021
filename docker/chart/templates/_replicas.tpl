{{- /*
The Deployment's `replicas` under autoscaling, or nothing where the field can be left out.

When an upgrade leaves out a field that Helm set before, Kubernetes resets it, in this case to 1. So
the live count is repeated. Server-side apply resets only the fields that Helm still owns, and the
autoscaler takes this one over when it first scales. From then on, setting it could conflict.
*/}}
{{- define "shardfeed.replicasToKeep" -}}
{{- with lookup "apps/v1" "Deployment" .Release.Namespace (include "shardfeed.name" .) }}
  {{- $serverSide := false }}
  {{- $owned := false }}
  {{- range .metadata.managedFields }}
    {{- if and (eq .operation "Apply") (hasPrefix "helm" .manager) }}
      {{- $serverSide = true }}
      {{- $owned = or $owned (hasKey (get .fieldsV1 "f:spec" | default dict) "f:replicas") }}
    {{- end }}
  {{- end }}
  {{- if or $owned (not $serverSide) }}
    {{- max .spec.replicas $.Values.autoscaling.minReplicas }}
  {{- end }}
{{- end }}
{{- end }}
