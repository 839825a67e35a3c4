# A second layer behind policy.toml: the pods reach DNS and the public web, and not the cluster.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: usrun
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: usrun
  policyTypes: [Ingress, Egress]
  ingress:
    - ports:
        - port: https
  egress:
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
      ports:
        - port: 80
        - port: 443
