package loopback

import "testing"

func TestAPortThatIsNotYetInUseIsNotHandedOutAgain(t *testing.T) {
	address, err := FreeAddress()
	if err != nil {
		t.Fatal(err)
	}
	if l, err := claim(address.String()); err == nil {
		_ = l.Close()
		t.Errorf("%s was claimed twice", address)
	}
}
