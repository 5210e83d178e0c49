{{- define "kvstore.name" -}}
{{- $name := ternary .Release.Name (printf "%s-kvstore" .Release.Name) (contains "kvstore" .Release.Name) -}}
{{- $name | trunc 50 | trimSuffix "-" -}}
{{- end }}

{{- define "kvstore.labels" -}}
app.kubernetes.io/name: kvstore
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvstore.target" -}}
dns://{{ include "kvstore.name" . }}.{{ .Release.Namespace }}.svc:7400
{{- end }}

{{- define "kvstore.secret" -}}
{{ .Values.existingSecret | default (include "kvstore.name" .) }}
{{- end }}

{{- define "kvstore.mebibytes" -}}
{{ mul (regexFind "^[0-9]+" . | atoi) (get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (regexFind "[MGT]i$" .)) }}
{{- end }}

{{- define "kvstore.driveCount" -}}
{{ ternary (len .Values.drives.hostPaths) (int .Values.drives.count) (eq .Values.mode "DaemonSet") }}
{{- end }}

{{/* Variables, not flags, so that `kvstore doctor` and `status` in a pod need no arguments. */}}
{{- define "kvstore.environment" -}}
{{- $size := div (mul (include "kvstore.mebibytes" .Values.drives.size) 9) 10 }}
{{- $drives := list }}
{{- range until (include "kvstore.driveCount" . | int) }}
{{- /* A folder below the mount, so that the node's private modes and fsGroup leave each other be. */}}
{{- $drives = append $drives (printf "/drives/%d/data:%dMiB" . $size) }}
{{- end }}
{{- $settings := dict
  "LISTEN" "0.0.0.0:7400"
  "TCP_PORT" "7401"
  "METRICS" "0.0.0.0:9400"
  "RAM" .Values.ram
  "DRIVE" (join "," $drives)
  "LINK_SPEED" .Values.linkSpeed
  "TENANTS" "/secrets/tenants.toml"
  "TLS_CERT" "/secrets/node.pem"
  "TLS_KEY" "/secrets/node.key"
  "TARGET" (include "kvstore.target" .)
  "TOKEN_FILE" "/secrets/admin.token"
  "CA" "/secrets/ca.pem"
  "TLS_NAME" "kvstore"
}}
{{- if .Values.drives.encrypt }}
{{- $_ := set $settings "ENCRYPTION_KEY" "/secrets/at-rest.key" }}
{{- end }}
{{- if eq .Values.mode "DaemonSet" }}
{{- $_ := set $settings "SOCKET" (printf "/run/kvstore/%s.%s" (include "kvstore.name" .) (.Release.Namespace | sha256sum | trunc 8)) }}
{{- end }}
{{- range $name, $value := .Values.settings }}
{{- /* As JSON, or ten million would be written 1e+07. */}}
{{- $_ := set $settings ($name | upper | replace "-" "_") (ternary $value (toJson $value) (kindIs "string" $value)) }}
{{- end }}
{{- range $name, $value := $settings }}
- {name: {{ print "KVSTORE_" $name | quote }}, value: {{ $value | quote }}}
{{- end }}
{{- end }}
