apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvstore.name" . }}
  labels: {{- include "kvstore.labels" . | nindent 4 }}
spec:
  # Clients resolve it to every node, and place blocks themselves.
  clusterIP: None
  # A draining node is not ready, but clients must go on reading from it.
  publishNotReadyAddresses: true
  selector: {{- include "kvstore.labels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7400}
    - {name: tcp, port: 7401}
    - {name: metrics, port: 9400}
