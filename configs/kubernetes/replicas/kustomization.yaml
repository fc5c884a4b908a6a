# Two replicas of the CPU group behind one Service. Each is a StatefulSet of its own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [a, b, ../base/shared]
