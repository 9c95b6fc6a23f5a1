package production

import (
	"crypto/x509"
	"os"
	"path/filepath"
	"slices"
	"testing"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1ac "k8s.io/client-go/applyconfigurations/core/v1"

	"github.com/stepdown/stepdown/test/harness"
)

func TestClientCertificatesAndTokensAreBothReviewed(t *testing.T) {
	s := parallel(t, append(slices.Clone(lasting), "--metrics-secure", "--metrics-review-client-certs")...)
	allowed, denied, untrusted := newKeyPair(t), newKeyPair(t), newKeyPair(t)
	bundle := slices.Concat(allowed.cert, denied.cert)

	// The untrusted certificate names a user who has the permission.
	binding := &rbacv1.ClusterRoleBinding{ObjectMeta: metav1.ObjectMeta{Name: s.Namespace}, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: "system:monitoring"}}
	for _, pair := range []*keyPair{allowed, untrusted} {
		binding.Subjects = append(binding.Subjects, rbacv1.Subject{Kind: rbacv1.UserKind, Name: pair.commonName(t)})
	}
	must(t, errorOf(admin().RbacV1().ClusterRoleBindings().Create(t.Context(), binding, metav1.CreateOptions{})))
	grant(t, s.Namespace, append(slices.Clone(mayReview), allow("get", "", "configmaps"))...)
	grant(t, s.Target, rbacv1.PolicyRule{Verbs: []string{"get"}, NonResourceURLs: []string{"/metrics"}})
	token := tokenOf(t, s.Target, "prometheus")

	file := filepath.Join(t.TempDir(), "ca.crt")
	published := corev1ac.ConfigMap("extension-apiserver-authentication", metav1.NamespaceSystem).WithData(map[string]string{"client-ca-file": string(bundle)})
	must(t, os.WriteFile(file, bundle, 0o600),
		errorOf(admin().CoreV1().ConfigMaps(metav1.NamespaceSystem).Apply(t.Context(), published, metav1.ApplyOptions{FieldManager: "test", Force: true})))

	fromCluster, fromFile := s.Leader("a"), s.Standby("b", "--metrics-client-ca="+file)
	for _, r := range []*harness.Actor{fromCluster, fromFile} {
		scraper{own: allowed}.expect(t, r, "/metrics", 200, "leader_election_master_status")
		scraper{own: allowed}.expect(t, r, "/debug/lifecycle", 403)
		scraper{own: denied}.expect(t, r, "/metrics", 403, denied.commonName(t))
		scraper{own: untrusted}.expect(t, r, "/metrics", 401)
		scraper{own: untrusted, token: token}.expect(t, r, "/metrics", 200)
		scraper{token: token}.expect(t, r, "/metrics", 200)
		scraper{}.expect(t, r, "/metrics", 401)
	}
	s.Settle()
}

func (p *keyPair) commonName(t *testing.T) string {
	cert, err := x509.ParseCertificate(p.parsed.Certificate[0])
	must(t, err)
	return cert.Subject.CommonName
}
