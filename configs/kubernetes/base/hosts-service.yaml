# Gives each pod a DNS name. No pod is ready until all have connected, so the names must resolve before that.
apiVersion: v1
kind: Service
metadata:
  name: jaxserve-hosts
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: jaxserve
    app.kubernetes.io/instance: jaxserve
  ports:
    - {name: control, port: 29501}
