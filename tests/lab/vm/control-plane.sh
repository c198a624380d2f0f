# usage: control-plane.sh DIRECTORY API_PORT ETCD_PORT PEER_PORT
# Runs etcd, the API server, the scheduler and the controllers on the host's loopback, until the
# process group is killed. Emulated, they would take half of the guest's time.
set -eu
cd "$1"
api=$2 etcd=http://127.0.0.1:$3 peer=http://127.0.0.1:$4
umask 077
trap 'kill -KILL 0' EXIT
export GOMAXPROCS=2 KUBECONFIG="$PWD/kubeconfig" KUBECACHEDIR="$PWD/cache"

# usage: write_kubeconfig FILE TOKEN PORT CERTIFICATE
write_kubeconfig() {
    cat >"$1" <<END
apiVersion: v1
kind: Config
current-context: lab
contexts: [{name: lab, context: {cluster: lab, user: lab}}]
users: [{name: lab, user: {token: "$2"}}]
clusters:
  - name: lab
    cluster: {server: "https://127.0.0.1:$3", certificate-authority: $4}
END
}

token=$(openssl rand -hex 16)
node_token=$(openssl rand -hex 16)
echo "$token,admin,admin,system:masters" >tokens.csv
echo "$node_token,system:node:lab,node,system:nodes" >>tokens.csv
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc \
    -subj /CN=lab -addext subjectAltName=IP:127.0.0.1,IP:10.96.0.1 -keyout key.pem -out cert.pem
write_kubeconfig kubeconfig "$token" "$api" cert.pem
write_kubeconfig admin.conf "$token" 6443 /etc/kubernetes/cert.pem
write_kubeconfig kubelet.conf "$node_token" 6443 /etc/kubernetes/cert.pem

etcd --data-dir=etcd --unsafe-no-fsync --log-level=warn \
    --listen-client-urls="$etcd" --advertise-client-urls="$etcd" --listen-peer-urls="$peer" \
    --initial-advertise-peer-urls="$peer" --initial-cluster=default="$peer" &
kube-apiserver --etcd-servers="$etcd" --secure-port="$api" \
    --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none \
    --tls-cert-file=cert.pem --tls-private-key-file=key.pem --token-auth-file=tokens.csv \
    --service-account-issuer=lab --service-account-key-file=cert.pem \
    --service-account-signing-key-file=key.pem --service-cluster-ip-range=10.96.0.0/24 \
    --disable-admission-plugins=TaintNodesByCondition --allow-privileged \
    --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction \
    --kubelet-client-certificate=cert.pem --kubelet-client-key=key.pem \
    --kubelet-preferred-address-types=ExternalIP \
    --enable-priority-and-fairness=false --anonymous-auth=false &
until kubectl get --raw /readyz && kubectl get namespace default; do
    kill -0 $!
    sleep 1
done

# Without a token to mount, pods start sooner. kubelet keeps the node's addresses, as it would a
# cloud provider's, so the API server reaches it through the forwarded port.
kubectl create --validate=false --filename=- <<END
apiVersion: v1
kind: ServiceAccount
metadata: {name: default, namespace: default}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Node
metadata: {name: lab, labels: {kubernetes.io/hostname: lab}}
status:
  addresses: [{type: InternalIP, address: 10.0.2.15}, {type: ExternalIP, address: 127.0.0.1}]
END

kube-scheduler --kubeconfig=kubeconfig --leader-elect=false --secure-port=0 &
# No node lifecycle controller, which would evict pods whenever the emulation is slow.
kube-controller-manager --kubeconfig=kubeconfig --leader-elect=false --secure-port=0 \
    --root-ca-file=cert.pem --controllers=daemonset,deployment,replicaset,job \
    --controllers=garbagecollector,namespace,serviceaccount,root-ca-cert-publisher &
tar --create --file=credentials.draft cert.pem key.pem admin.conf kubelet.conf
mv credentials.draft credentials.tar
wait
