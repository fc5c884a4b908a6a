# Gives each pod a name. No pod is ready until they have met, so the names are published before that.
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
