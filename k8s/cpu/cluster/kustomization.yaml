apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: silent-exit
resources: [../../base]
images:
  - name: silent-exit
    newName: silent-exit # set this to the repository that you pushed the image to
    newTag: 0.5.0-cpu
