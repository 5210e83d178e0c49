{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "kvstore.name" . }}
  labels: {{- merge (include "kvstore.labels" . | fromYaml) .Values.podMonitor.labels | toYaml | nindent 4 }}
spec:
  # The alerts know the nodes as the job `kvstore`.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "kvstore.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
{{- end }}
