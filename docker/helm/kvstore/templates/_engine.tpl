{{/* What an engine's pod needs. Only the notes show it. */}}
{{- define "kvstore.enginePod" -}}
{{- $daemon := eq .Values.mode "DaemonSet" -}}
{{- if $daemon -}}
securityContext:
  supplementalGroups: [10001]
{{ end -}}
containers:
  - name: engine
    env:
      - {name: KVSTORE_CA, value: /etc/kvstore/ca.pem}
      - {name: KVSTORE_TOKEN_FILE, value: /etc/kvstore/default.token}
      - {name: KVSTORE_TLS_NAME, value: kvstore}
    volumeMounts:
      - {name: kvstore, mountPath: /etc/kvstore, readOnly: true}
      {{- if $daemon }}
      - {name: kvstore-socket, mountPath: /run/kvstore, readOnly: true}
      {{- end }}
volumes:
  - name: kvstore
    secret:
      secretName: {{ .Values.existingSecret | default (printf "%s-client" (include "kvstore.name" .)) | quote }}
      items:
        - {key: ca.pem, path: ca.pem}
        - {key: default.token, path: default.token}
  {{- if $daemon }}
  - name: kvstore-socket
    hostPath: {path: /run/kvstore, type: DirectoryOrCreate}
  {{- end }}
{{- end }}
