package harness

import (
	"context"
	"errors"

	flowcontrolv1 "k8s.io/api/flowcontrol/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
)

// LimitConcurrency puts all of the replicas' requests in a tiny priority level,
// and waits until that is in force. The level has about three seats and no queue,
// so the server answers 429 to whatever does not fit.
func (s *Scenario) LimitConcurrency() {
	s.t.Helper()
	flowControl, meta, all := s.ControlPlane.Client().FlowcontrolV1(), metav1.ObjectMeta{Name: s.Namespace}, []string{"*"}
	level, err := flowControl.PriorityLevelConfigurations().Create(s.Context(), &flowcontrolv1.PriorityLevelConfiguration{
		ObjectMeta: meta,
		Spec: flowcontrolv1.PriorityLevelConfigurationSpec{
			Type: flowcontrolv1.PriorityLevelEnablementLimited,
			Limited: &flowcontrolv1.LimitedPriorityLevelConfiguration{
				NominalConcurrencyShares: new(int32(1)),
				BorrowingLimitPercent:    new(int32(0)),
				LimitResponse:            flowcontrolv1.LimitResponse{Type: flowcontrolv1.LimitResponseTypeReject},
			},
		},
	}, metav1.CreateOptions{})
	s.Must(err)
	_, err = flowControl.FlowSchemas().Create(s.Context(), &flowcontrolv1.FlowSchema{
		ObjectMeta: meta,
		Spec: flowcontrolv1.FlowSchemaSpec{
			PriorityLevelConfiguration: flowcontrolv1.PriorityLevelConfigurationReference{Name: level.Name},
			MatchingPrecedence:         500,
			Rules: []flowcontrolv1.PolicyRulesWithSubjects{{
				Subjects: []flowcontrolv1.Subject{{
					Kind:           flowcontrolv1.SubjectKindServiceAccount,
					ServiceAccount: &flowcontrolv1.ServiceAccountSubject{Namespace: s.Namespace, Name: account},
				}},
				ResourceRules: []flowcontrolv1.ResourcePolicyRule{{Verbs: all, APIGroups: all, Resources: all, Namespaces: all, ClusterScope: true}},
			}},
		},
	}, metav1.CreateOptions{})
	s.Must(err)

	client, err := rest.HTTPClientFor(s.Account)
	s.Must(err)
	s.Eventually(func(context.Context) error {
		resp, err := client.Get(s.Account.Host + "/api/v1/namespaces/" + s.Namespace + "/configmaps/" + Source)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		if resp.Header.Get(flowcontrolv1.ResponseHeaderMatchedPriorityLevelConfigurationUID) != string(level.UID) {
			return errors.New("the priority level is not in force")
		}
		return nil
	})
}
