apiVersion: v1
kind: Service
metadata:
  {{- include "shardfeed.metadata" . | nindent 2 }}
spec:
  # Headless: the name has the address of each ready replica, and trainers spread the load.
  clusterIP: None
  selector: {{ include "shardfeed.selector" . }}
  ports:
    - {name: grpc, port: 7461, targetPort: grpc}
    - {name: admin, port: 7462, targetPort: admin}
