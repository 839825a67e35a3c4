# Where a new sandbox is asked for: any pod that is ready.
apiVersion: v1
kind: Service
metadata:
  name: usrun
spec:
  selector:
    app.kubernetes.io/name: usrun
  ports:
    - name: https
      port: 8443
      targetPort: https
---
# Gives each pod the name that is in its sandboxes' `url`.
apiVersion: v1
kind: Service
metadata:
  name: usrun-pods
spec:
  clusterIP: None
  # A pod that drains is not ready, and its clients still collect their results.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: usrun
  ports:
    - name: https
      port: 8443
      targetPort: https
