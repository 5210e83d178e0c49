{{- if not .Values.existingSecret }}
{{- $name := include "kvstore.name" . }}
{{- $files := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $files }}
{{- $ca := genCA "kvstore CA" 3650 }}
{{- $node := genSignedCert "kvstore node" nil (list "kvstore") 3650 $ca }}
{{- $admin := randBytes 32 | sha256sum }}
{{- $token := randBytes 32 | sha256sum }}
{{- $files = dict
  "ca.pem" (b64enc $ca.Cert)
  "node.pem" (b64enc $node.Cert)
  "node.key" (b64enc $node.Key)
  "at-rest.key" (randBytes 32 | sha256sum | b64enc)
  "admin.token" (b64enc $admin)
  "default.token" (b64enc $token)
  "tenants.toml" (printf "admin_token = %q\n\n[tenants.default]\ntoken = %q\n" $admin $token | b64enc)
}}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "kvstore.labels" . | nindent 4 }}
  annotations:
    # The drives outlive the release, and so must their key.
    helm.sh/resource-policy: keep
data: {{- toYaml $files | nindent 2 }}
---
# All that an engine needs, and no more.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-client
  labels: {{- include "kvstore.labels" . | nindent 4 }}
data: {{- pick $files "ca.pem" "default.token" | toYaml | nindent 2 }}
{{- end }}
