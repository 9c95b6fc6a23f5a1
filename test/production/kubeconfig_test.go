package production

import (
	"path/filepath"
	"testing"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
)

// A ServiceAccount's token is a JWT that has not expired, so the plugin sends it as it is,
// and never contacts the issuer.
func TestTheDemoSignsInWithOIDC(t *testing.T) {
	s := parallel(t, lasting...)
	path := filepath.Join(t.TempDir(), "kubeconfig")
	must(t, controlplane.WriteKubeconfig(path, s.Account, s.Namespace))
	config, err := clientcmd.LoadFromFile(path)
	must(t, err)
	for _, user := range config.AuthInfos {
		user.Token, user.AuthProvider = "", &clientcmdapi.AuthProviderConfig{Name: "oidc", Config: map[string]string{
			"idp-issuer-url": "https://127.0.0.1:1", "client-id": "test", "id-token": user.Token,
		}}
	}
	must(t, clientcmd.WriteToFile(*config, path))
	s.Start("a", "--kubeconfig="+path).Logs("Handover complete")
}
