# One group of pods that serves one model. An overlay names the model and the hardware.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - statefulset.yaml
  - hosts-service.yaml
  - network-policy.yaml
  - shared
