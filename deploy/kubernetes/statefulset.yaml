# A pod keeps its name and its volume, so a sandbox's url and overlay outlive the pod.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: usrun
spec:
  serviceName: usrun-pods
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: usrun
  template:
    metadata:
      labels:
        app.kubernetes.io/name: usrun
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # So that the pause process reaps the sentries of a worker that died.
      shareProcessNamespace: true
      # The drain in server.toml, and 10 s more.
      terminationGracePeriodSeconds: 70
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise each mount changes the modes of the tenants' files.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      nodeSelector:
        kubernetes.io/os: linux
      containers:
        - name: usrun
          image: usrun
          args:
            - serve
            - --config=/run/usrun/config/server.toml
            - --listen=0.0.0.0:8443
            - --url=https://$(POD).usrun-pods.$(NAMESPACE).svc:8443
          env:
            - name: POD
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
          ports:
            - name: https
              containerPort: 8443
          readinessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 10
            failureThreshold: 12
          # Memory: each tenant's max_running times limits.memory, and room for usrun itself.
          resources:
            requests: {cpu: "4", memory: 10Gi}
            limits: {memory: 10Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # Guests see /etc, and have a /run of their own.
          volumeMounts:
            - {name: state, mountPath: /var/lib/usrun}
            - {name: config, mountPath: /run/usrun/config, readOnly: true}
            - {name: tls, mountPath: /run/usrun/tls, readOnly: true}
      volumes:
        - name: config
          configMap:
            name: usrun
        - name: tls
          secret:
            secretName: usrun-tls
            defaultMode: 288 # 0440
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 100Gi
