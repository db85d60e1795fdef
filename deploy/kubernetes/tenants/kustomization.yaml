# A component: add `components: [../tenants]` to the kustomization of cpu or of gpu.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
# Its name has a hash of the file, so a change restarts the daemons. They keep their pools.
configMapGenerator:
  - { name: kvd-tenants, namespace: kvd, files: [kvd.toml] }
patches:
  - path: sockets.yaml
# In gpu, this comes after cpu has named the image.
replacements:
  - source: { kind: DaemonSet, fieldPath: "spec.template.spec.containers.[name=kvd].image" }
    targets:
      - select: { kind: DaemonSet }
        fieldPaths: ["spec.template.spec.initContainers.[name=tenants].image"]
