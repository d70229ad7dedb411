package main

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

// runWithInput is runCommand with input as standard input.
func runWithInput(t *testing.T, code int, input string, args ...string) string {
	t.Helper()
	var out strings.Builder
	require.Equal(t, code, runTool(t.Context(), args, strings.NewReader(input), &out, &out), out.String())
	return out.String()
}

// openStoreAfterOutage returns a store with four abandoned keys, and the provider key of the last.
func openStoreAfterOutage(t *testing.T) (store *idempotency.Store, providerKey string) {
	store = openStore(t, nil)
	for _, call := range []struct{ scope, key, label, cause string }{
		{"bob", "k1", "charge", "timeout"},
		{"ann", "k3", "refund", "timeout"},
		{"ann", "k2", "charge", "connection refused"},
		{"ann", "k1", "charge", "timeout"},
	} {
		_, err := idempotency.Do(t.Context(), store.Scope(call.scope), idempotency.Request{Key: call.key, Label: call.label}, func(ctx context.Context) (string, error) {
			providerKey = idempotency.DeriveKey(ctx, "charge")
			return "", idempotency.Unknown(errors.New(call.cause))
		})
		require.Error(t, err)
	}
	return store, providerKey
}

func listKeys(t *testing.T, store *idempotency.Store, status idempotency.Status) (names []string) {
	for r, err := range store.List(t.Context(), status) {
		require.NoError(t, err)
		names = append(names, strings.Join(append(r.Scopes, r.Key), "/"))
	}
	return names
}

func TestList_FiltersGroupsAndDerivesKeys(t *testing.T) {
	_, providerKey := openStoreAfterOutage(t)
	countLines := func(args ...string) int { return strings.Count(runCommand(t, 0, append(args, "--json")...), "\n") }
	assert.Equal(t, 3, countLines("list", "--label", "charge"))
	assert.Equal(t, 2, countLines("list", "--label", "charge", "--cause", "time"))
	assert.Equal(t, 0, countLines("list", "--older-than", "1h"))
	assert.Regexp(t, `^KEYS +OLDEST +LABEL\n3 +\S+ +charge\n1 +\S+ +refund\n$`, runCommand(t, 0, "list", "--group-by", "label"))
	assert.Regexp(t, `^{"cause":"timeout","keys":2,.*\n{"cause":"connection refused","keys":1,`, runCommand(t, 0, "list", "--group-by", "cause", "--scope", "ann", "--json"))
	assert.Contains(t, runCommand(t, 1, "list", "--group-by", "key"), "neither label nor cause")
	assert.Regexp(t, `DERIVED KEY charge +`+providerKey, runCommand(t, 0, "show", "k1", "--scope", "ann", "--step", "charge"))
	assert.Contains(t, runCommand(t, 0, "list", "--json", "--step", "charge"), `"derived_keys":{"charge":"`+providerKey)
}

func TestResolve_FilterChangesKeysOnlyWithYes(t *testing.T) {
	store, _ := openStoreAfterOutage(t)
	args := []string{"resolve", "--label", "charge", "--cause", "timeout", "--done", "--error", "card declined"}
	assert.Regexp(t, `(?s)bob +k1.*ann +k1.*add --yes, and the 2 keys above become done`, runCommand(t, 1, args...))
	assert.Contains(t, runCommand(t, 1, "resolve", "--free", "--yes"), "give either one KEY")
	assert.Contains(t, runCommand(t, 1, "resolve", "k1", "--all", "--free", "--yes"), "give either one KEY")
	assert.Contains(t, runCommand(t, 1, "resolve", "--label", "", "--all", "--free", "--yes"), "--label is empty")
	assert.Contains(t, runCommand(t, 1, "resolve", "--label", "mistyped", "--free", "--yes"), "no abandoned key")
	assert.Len(t, listKeys(t, store, idempotency.StatusAbandoned), 4)

	assert.Contains(t, runCommand(t, 0, append(args, "--yes")...), "2 keys are done")
	assert.ElementsMatch(t, []string{"ann/k1", "bob/k1"}, listKeys(t, store, idempotency.StatusDone))
	_, err := attemptKey(t, store.Scope("bob"), "k1", nil)
	final, ok := errors.AsType[*idempotency.FinalError](err)
	require.True(t, ok, err)
	assert.Equal(t, "card declined", final.Message)
}

func TestResolve_ReadsKeysFromStandardInput(t *testing.T) {
	store, _ := openStoreAfterOutage(t)
	_, _ = attemptKey(t, store.Scope("ann"), "paid", nil)
	args := []string{"resolve", "--stdin", "--free", "--yes", "--scope", "ann"}
	assert.Contains(t, runWithInput(t, 1, "\r\n", args...), "the list is empty")
	assert.Contains(t, runWithInput(t, 1, "k1\nk\xff\n", args...), "line 2: ")
	assert.Contains(t, runWithInput(t, 1, "k1\n", "resolve", "--stdin", "--free", "--yes"), "skipping k1")
	assert.Empty(t, listKeys(t, store, idempotency.StatusReleased))

	assert.Regexp(t, `(?s)skipping paid.*2 keys are released`, runWithInput(t, 1, "\ufeffk1\r\n\r\nk2\r\npaid\r\nk1", args...))
	assert.ElementsMatch(t, []string{"ann/k1", "ann/k2"}, listKeys(t, store, idempotency.StatusReleased))

	runWithInput(t, 0, runCommand(t, 0, "list", "--json", "--label", "charge"), "resolve", "--stdin=json", "--free", "--yes")
	assert.Equal(t, []string{"ann/k3"}, listKeys(t, store, idempotency.StatusAbandoned))
}

func TestResolve_WrongKindIsSkippedUnlessForced(t *testing.T) {
	store, _ := openStoreAfterOutage(t)
	newHTTPClient(t, store, nil, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) })("web")
	assert.Regexp(t, `(?s)skipping web: .*an HTTP client.*4 keys are done`, runCommand(t, 1, "resolve", "--all", "--done", "--result", "1", "--yes"))
	runInDefaultScope(t, 0, "resolve", "web", "--done", "--result", "1", "--force")
	runInDefaultScope(t, 0, "resolve", "web", "--replace", "--status", "201", "--force")
	assert.Contains(t, runInDefaultScope(t, 0, "show", "web", "--result"), "HTTP 201")
}

func TestRedact_ReadsScopesFileAndReportsUnmatched(t *testing.T) {
	store := openStore(t, nil)
	shop := store.Scope("shop")
	for _, s := range []*idempotency.Store{shop.Scope("ann").Scope("pay"), shop.Scope("bob"), shop.Scope("eve"), store.Scope("ann")} {
		_, _ = attemptKey(t, s, "k", nil)
	}
	file := writeFile(t, "\ufeffann\r\n\r\nbob\r\neve \r\n")
	assert.Regexp(t, `^redacted +2\nleft +0\nmatched nothing +"eve "\n$`, runCommand(t, 0, "redact", "--scope", "shop", "--scopes-file", file))
	assert.ElementsMatch(t, []string{"", "", "shop/eve/k", "ann/k"}, listKeys(t, store, idempotency.StatusDone))
	assert.JSONEq(t, `{"redacted":1,"left":0,"unmatched":["bob"]}`, runWithInput(t, 0, "ann\nbob", "redact", "--scopes-file", "-", "--json"))
	assert.Contains(t, runCommand(t, 0, "redact", "--scope", "mistyped"), "matched nothing")
}
