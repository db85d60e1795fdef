# A component: add `components: [../disk]` to the kustomization of cpu or of gpu.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: drives.yaml
