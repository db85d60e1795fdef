# A component: add `components: [../disk]` to the kustomization of cpu or of gpu.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: drives.yaml
# In gpu, this comes after cpu has named the image.
replacements:
  - source: { kind: DaemonSet, fieldPath: "spec.template.spec.containers.[name=kvd].image" }
    targets:
      - select: { kind: DaemonSet }
        fieldPaths: ["spec.template.spec.initContainers.[name=drives].image"]
