# JAX and NCCL pick their own ports and check no credentials, so only the group's own pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: jaxserve
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: jaxserve
      app.kubernetes.io/instance: jaxserve
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: jaxserve
              app.kubernetes.io/instance: jaxserve
    - ports:
        - {port: 8000, protocol: TCP}
        - {port: 50051, protocol: TCP}
