package integration

import (
	"context"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/wrapperspb"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/automigrate"
	"github.com/idempotency/idempotency/cmd/idemctl/backend"
	"github.com/idempotency/idempotency/idemgrpc"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/idemtest"
	"github.com/idempotency/idempotency/integration/internal/testdb"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

var dump = flag.Bool("dump", false, "write the dumps of a new record format")

// dumpName is the table or prefix in a dump.
const dumpName = "dumped_keys"

func dumpPath(format int, name string) string {
	return fmt.Sprintf("testdata/format%d/%s.txt", format, name)
}

// options returns those of the store that writes and opens a format's dump.
func options(t *testing.T, format int) idempotency.Options {
	o := idempotency.Options{ManualPurge: true, Propagators: []idempotency.Propagator{dumpPropagator{}}}
	if format >= model.Format2 {
		var err error
		o.Cipher, err = idempotency.AESGCM([]byte("a key that is only for the dumps"))
		require.NoError(t, err)
	}
	return o
}

// checkout is a flow whose steps answer with word. Its last step fails if word is not "new".
func checkout(word string) *idempotency.Flow[string, string] {
	return idempotency.NewFlow("checkout", func(ctx context.Context, input string) (string, error) {
		order, _ := idempotency.StepTx(ctx, "order", func(context.Context, *gorm.DB) (string, error) { return word, nil })
		_, declined := idempotency.Step(ctx, "card", func(context.Context, string) (int, error) { return 0, idempotency.Final(errors.New(word)) })
		_, mail := idempotency.StepOnce(ctx, "mail", func(context.Context) (int, error) { return 0, errors.New(word) })
		key, err := idempotency.Step(ctx, "charge", func(_ context.Context, key string) (string, error) {
			if word != "new" {
				return "", errors.New(word)
			}
			return key, nil
		})
		return fmt.Sprint(input, " ", order, " ", declined, " ", errors.Is(mail, idempotency.ErrAbandoned), " ", key), err
	})
}

// visitFlows runs one flow on an encrypting store and one on a plain store.
func visitFlows(t *testing.T, repo repository.Repository, word string) (got []string) {
	for _, format := range []int{model.Format1, model.Format2} {
		r, _ := checkout(word).Do(t.Context(), testdb.Wrap(t, repo, options(t, format)), fmt.Sprint("flow ", format), "é")
		got = append(got, r.Value)
	}
	return got
}

// newLongFlow returns a flow whose journal has attachments, a patch, a propagated value and an Await.
func newLongFlow(word string) *idempotency.Flow[string, string] {
	return idempotency.NewFlow("long", func(ctx context.Context, input string) (string, error) {
		document, _ := idempotency.Step(ctx, "document", func(context.Context, string) (string, error) { return strings.Repeat(word, 3000), nil })
		isPatched := idempotency.Patched(ctx, "confirmation")
		confirmed, err := idempotency.Await[string](ctx, "confirm", time.Hour)
		return fmt.Sprint(input, " ", strings.Count(document, "old"), " ", isPatched, " ", ctx.Value(dumpPropagator{}), " ", confirmed), err
	})
}

// dumpPropagator stores the string "old", and restores it under its own type.
type dumpPropagator struct{}

func (dumpPropagator) Inject(_ context.Context, values map[string]string) { values["word"] = "old" }

func (p dumpPropagator) Extract(ctx context.Context, values map[string]string) context.Context {
	return context.WithValue(ctx, p, values["word"])
}

// writeFormat3Flows leaves one flow started and one waiting.
func writeFormat3Flows(t *testing.T, s *idempotency.Store) {
	_, err := checkout("old").Start(t.Context(), s, "started", "é")
	require.NoError(t, err)
	_, err = newLongFlow("old").Do(t.Context(), s, "waiting", "é")
	require.ErrorIs(t, err, idempotency.ErrWaiting)
}

// recoverDumpedFlows finishes the flows of a dump, one by a retry and the others by Recover, and returns their results.
func recoverDumpedFlows(t *testing.T, s *idempotency.Store, format int) (results []string) {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	var recoverer sync.WaitGroup
	defer recoverer.Wait()
	defer cancel()
	short, long := checkout("new"), newLongFlow("new")
	_, err := short.Do(ctx, s, "flow 1", "é")
	require.NoError(t, err)
	recoverer.Go(func() { assert.NoError(t, s.Recover(ctx, short, long)) })
	waitForResult := func(flow *idempotency.Flow[string, string], key string) {
		r, err := flow.Get(ctx, s, key)
		for ; errors.Is(err, idempotency.ErrInProgress); r, err = flow.Get(ctx, s, key) {
			time.Sleep(10 * time.Millisecond)
		}
		require.NoError(t, err)
		results = append(results, r.Value)
	}
	waitForResult(short, "flow 1")
	waitForResult(short, "flow 2")
	if format >= model.Format3 {
		require.ErrorContains(t, long.CompleteStep(ctx, s, "waiting", "confirm", 5), "wrong type")
		require.NoError(t, long.CompleteStep(ctx, s, "waiting", "confirm", "new"))
		waitForResult(short, "started")
		waitForResult(long, "waiting")
	}
	return results
}

// expectedFlowResults has the results of each format's flows. Most end with a step's key.
var expectedFlowResults = map[int][]string{
	model.Format2: {"é old old true c6c4c7a49d51f6655045969fd6335cfd", "é old old true c56331af22f116e038847ee8e9eb647d"},
	model.Format3: {
		"é old old true e2394ae800835026c1c4bb0eea0cf11f", "é old old true fd95bd739398f9006935503cfd4e6d43",
		"é new new true 6512a3c9b62011b20ca0d5615502923b", "é 3000 true old new",
	},
}

// visit makes the same calls when a dump is written and when it is opened. Work
// that runs answers with word.
func visit(t *testing.T, s *idempotency.Store, word string) map[string]string {
	ctx, got := t.Context(), map[string]string{}
	run := func(s *idempotency.Store, key string, ttl time.Duration, value any, err error) {
		r, err := idempotency.Do(ctx, s, idempotency.Request{Key: key, TTL: ttl, Payload: map[string]any{"cents": 500, "to": "é"}},
			func(context.Context) (any, error) { return value, err })
		got[key] = strings.TrimSuffix(fmt.Sprint(r.Value, " ", err), fmt.Sprintf(": %q", key))
	}
	run(s, "value", 0, []any{word, 9007199254740993}, nil)
	run(s.Scope("tenant").Scope("é"), "scoped 😀 ", idempotency.Forever, word, nil)
	run(s, "expired", time.Second, word, nil)
	run(s, "final", 0, nil, idempotency.Final(errors.New(word)))
	run(s, "not stored", 0, func() {}, nil)
	run(s, "abandoned", 0, nil, idempotency.Unknown(errors.New(word)))
	run(s, "released", 0, nil, idempotency.Retryable(errors.New(word)))
	got["reserved"] = fmt.Sprint(s.TryReserve(ctx, "reserved"))

	once, err := idemhttp.New(s, idemhttp.SingleTenant, nil)
	require.NoError(t, err)
	w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, http.MethodPost, "/pay?a=1", strings.NewReader(`{"cents":500}`))
	r.Header.Set("Idempotency-Key", "http")
	once(http.RedirectHandler("/"+word, http.StatusSeeOther)).ServeHTTP(w, r)
	got["http"] = fmt.Sprint(w.Code, " ", w.Header().Get("Location"))

	intercept, err := idemgrpc.New(s, idemgrpc.SingleTenant, nil)
	require.NoError(t, err)
	reply, err := intercept(metadata.NewIncomingContext(ctx, metadata.Pairs("idempotency-key", "grpc")), wrapperspb.Int64(500),
		&grpc.UnaryServerInfo{FullMethod: "/Bank/Pay"}, func(context.Context, any) (any, error) { return wrapperspb.String(word), nil })
	require.NoError(t, err)
	got["grpc"] = reply.(*wrapperspb.StringValue).GetValue()
	return got
}

// Every release must pass this on the dumps as they are.
func TestStoredRecordsOpenAndReplay(t *testing.T) {
	t.Parallel()
	testdb.Each(t, testdb.Main, func(t *testing.T, p testdb.Place) {
		for format := 1; format <= model.Version; format++ {
			p := testdb.New(t, p.Backend)
			text, err := os.ReadFile(dumpPath(format, p.Backend))
			require.NoError(t, err)
			b, clock := p.Connect(t), idemtest.NewClock()
			restore(t, b, strings.ReplaceAll(string(text), dumpName, p.Name))
			clock.Advance(time.Minute)
			repo := p.Repository(t, b, clock.Now)
			s := testdb.Wrap(t, repo, options(t, format))
			want := map[idempotency.Status]int64{"running": 1, "abandoned": 1, "done": 7, "released": 1, "expired": 1}
			if format >= model.Format2 && b.DB != nil {
				assert.Equal(t, expectedFlowResults[format], recoverDumpedFlows(t, s, format))
				want["done"] += int64(len(expectedFlowResults[format]))

				var formats []int
				require.NoError(t, b.DB.Table(p.Name).Where("state = ?", model.Done).Distinct().Pluck("format_version", &formats).Error)
				assert.NotContains(t, formats, model.Format3, "earlier releases must replay every finished record")
			}

			counts, err := s.Stats(t.Context())
			require.NoError(t, err)
			assert.Equal(t, want, counts)
			for r, err := range s.Scope("tenant").List(t.Context()) {
				require.NoError(t, err)
				assert.Equal(t, []string{"tenant", "é", "scoped 😀 "}, append(r.Scopes, r.Key))
			}
			_, err = do(t, s, "running", "new")
			require.ErrorIs(t, err, idempotency.ErrInProgress)
			assert.Equal(t, map[string]string{
				"value": "[old 9007199254740993] <nil>", "scoped 😀 ": "old <nil>", "final": "<nil> old", "reserved": "false <nil>",
				"not stored": fmt.Sprint(nil, " ", idempotency.ErrNoResult), "abandoned": fmt.Sprint(nil, " ", idempotency.ErrAbandoned),
				"expired": "new <nil>", "released": "<nil> new", "http": "303 /old", "grpc": "old",
			}, visit(t, s, "new"))
		}
	})
}

func restore(t *testing.T, b *backend.Backend, text string) {
	if b.DB != nil {
		runScript(t, b.DB, text)
		return
	}
	for line := range strings.Lines(text) {
		key, encoded, _ := strings.Cut(strings.TrimSpace(line), " ")
		value, err := hex.DecodeString(encoded)
		require.NoError(t, err)
		require.NoError(t, b.Redis.Set(t.Context(), key, value, 0).Err())
	}
}

// rawDump returns all that a place stores.
func rawDump(t *testing.T, p testdb.Place, b *backend.Backend) (text string) {
	if b.DB == nil {
		for _, key := range b.Redis.Keys(t.Context(), p.Name+"*").Val() {
			text += key + b.Redis.Get(t.Context(), key).Val()
		}
		return text
	}
	var rows []map[string]any
	require.NoError(t, b.DB.Table(p.Name).Find(&rows).Error)
	return fmt.Sprintf("%s", rows)
}

func TestWithACipherNoValueIsStoredInTheClear(t *testing.T) {
	t.Parallel()
	const marker = "mrkmrkmrkmrk"
	testdb.Each(t, testdb.Main, func(t *testing.T, p testdb.Place) {
		for _, format := range []int{model.Format1, model.Format2} {
			p := testdb.New(t, p.Backend)
			s, b := p.Store(t, options(t, format))
			visit(t, s, marker)
			_, _ = checkout(marker).Do(t.Context(), s, "flow", marker)
			_, _ = idempotency.Do(idempotency.WithTraceID(t.Context(), marker), s, idempotency.Request{Key: "running", Label: marker},
				func(context.Context) (int, error) {
					require.NoError(t, s.MarkDone(t.Context(), "abandoned", idempotency.Raw(marker)))
					dumped := rawDump(t, p, b)
					require.Contains(t, dumped, "reserved", "keys stay in the clear")
					inJournal := base64.StdEncoding.EncodeToString([]byte(`"` + marker))[:16]
					assert.Equal(t, format == model.Format1, strings.Contains(dumped, marker))
					assert.Equal(t, format == model.Format1 && b.DB != nil, strings.Contains(dumped, inJournal))
					return 0, nil
				})
		}
	})
}

func TestWriteDumps(t *testing.T) {
	if !*dump {
		t.Skip("run with -dump when the record format changes")
	}
	testdb.Each(t, testdb.Main, func(t *testing.T, p testdb.Place) {
		b := p.Connect(t)
		repo, o := p.Repository(t, b, idemtest.NewClock().Now), options(t, model.Version)
		o.TTL, o.Lease = 24*time.Hour, time.Hour
		s := testdb.Wrap(t, repo, o)
		visit(t, s, "old")
		if b.DB != nil {
			visitFlows(t, repo, "old")
			writeFormat3Flows(t, s)
		}
		write := func(name, text string) {
			f, err := os.OpenFile(dumpPath(model.Version, name), os.O_CREATE|os.O_EXCL|os.O_WRONLY, 0o600) // A dump is never rewritten.
			require.NoError(t, err)
			_, err = f.WriteString(strings.ReplaceAll(text, p.Name, dumpName))
			require.NoError(t, errors.Join(err, f.Close()))
		}
		_, err := idempotency.Do(t.Context(), s, idempotency.Request{Key: "running"}, func(ctx context.Context) (int, error) {
			if b.DB == nil {
				var lines strings.Builder
				for _, key := range b.Redis.Keys(ctx, p.Name+"*").Val() {
					fmt.Fprintf(&lines, "%s %x\n", key, b.Redis.Get(ctx, key).Val())
				}
				write(p.Backend, lines.String())
				return 0, nil
			}
			write(p.Backend, dumpSQL(t, b, p.Name, p.Backend))
			if p.Backend == "sqlite" && testdb.URL("sqlserver") == "" {
				write("sqlserver", "-- SQLite's rows in T-SQL. This was not dumped from a SQL Server.\n"+dumpSQL(t, b, p.Name, "sqlserver"))
			}
			return 0, nil
		})
		require.NoError(t, err)
	})
}

func dumpSQL(t *testing.T, b *backend.Backend, table, dialect string) string {
	script, err := automigrate.SQL(dialect, &automigrate.Options{Table: table})
	require.NoError(t, err)
	text, bytes := "'%s'", "X'%x'"
	switch dialect {
	case "postgres":
		bytes = `'\x%x'`
	case "sqlserver":
		text, bytes = "N'%s'", "0x%x"
	}
	var records []model.Record
	require.NoError(t, b.DB.Table(table).Order("idempotency_key").Find(&records).Error)
	literal := func(b []byte) string {
		if b == nil {
			return "NULL"
		}
		return fmt.Sprintf(bytes, b)
	}
	for _, r := range records {
		script += fmt.Sprintf("INSERT INTO %s VALUES (%s,"+text+","+text+",%d,%s,%d,%s,%d,%s,%d,%d,%d,%d);\n", table, literal(r.ID[:]), r.Key, r.Scope,
			r.State, literal(r.Owner[:]), r.Attempt, literal(r.PayloadHash), r.Outcome, literal(r.Result), r.Version, r.CreatedAt, r.LeaseUntil, r.ExpiresAt)
	}
	return script
}
