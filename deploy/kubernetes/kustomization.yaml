# kubectl apply -k deploy/kubernetes, after the steps in docs/backends.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: usrun
resources:
  - namespace.yaml
  - services.yaml
  - statefulset.yaml
  - network-policy.yaml
# The name gets a hash of the files, so that an edit restarts the pods.
configMapGenerator:
  - name: usrun
    files:
      - server.toml
      - policy.toml
images:
  - name: usrun
    newName: registry.example/usrun
    newTag: 0.1.0
