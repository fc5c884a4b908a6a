# The Service that clients call. It routes only to rank 0, and only while that pod is ready.
apiVersion: v1
kind: Service
metadata:
  name: jaxserve
spec:
  selector:
    app.kubernetes.io/name: jaxserve
    apps.kubernetes.io/pod-index: "0"
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
