apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../overlays/cpu]
components: [../../components/replica]
namePrefix: b-
labels:
  - pairs: {app.kubernetes.io/instance: b-jaxserve}
    includeSelectors: true
