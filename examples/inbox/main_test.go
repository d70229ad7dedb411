package main

import (
	"context"
	"log"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
)

func Example() {
	main()
	// Output:
	// balance: 120
	// dead letter: {"id":"m2","account":"ann","cents":99}
	// dead letter: {"id":"m4","account":"bob","cents":5}
}

// Every kill is followed by a wait of this length.
const testAckWait = 500 * time.Millisecond

// TestMain lets the test binary be a consumer that is killed at a chosen point.
func TestMain(m *testing.M) {
	if url := os.Getenv("INBOX_BROKER"); url != "" {
		log.Fatal(runConsumer(url, os.Getenv("INBOX_DIR"), os.Getenv("INBOX_KILL")))
	}
	m.Run()
}

func killIf(now bool) {
	if now {
		self, _ := os.FindProcess(os.Getpid())
		_ = self.Kill()
		time.Sleep(time.Hour)
	}
}

// fatalMsg kills the process as the consumer reaches a point in its handling of the message.
type fatalMsg struct {
	jetstream.Msg
	point string
}

func (m fatalMsg) Data() []byte { killIf(m.point == "before"); return m.Msg.Data() }
func (m fatalMsg) Ack() error   { killIf(m.point == "after"); return m.Msg.Ack() }
func (m fatalMsg) Term() error  { killIf(m.point == "dead-lettered"); return m.Msg.Term() }

func runConsumer(url, dir, point string) error {
	ctx := context.Background()
	db, store, err := openDatabase(ctx, dir)
	if err != nil {
		return err
	}
	if err := db.Callback().Update().After("gorm:update").Register("kill", func(*gorm.DB) { killIf(point == "in") }); err != nil {
		return err
	}
	conn, err := nats.Connect(url)
	if err != nil {
		return err
	}
	b, err := connect(ctx, conn, testAckWait)
	if err != nil {
		return err
	}
	c := consumer{store: store.Scope("deposits"), js: b.js, retryCounts: b.retryCounts, initialBackoff: time.Millisecond}
	return consume(ctx, b.queue, func(ctx context.Context, msg jetstream.Msg) error { return c.handle(ctx, fatalMsg{msg, point}) })
}

func TestEachMessageIsAppliedOnceOrDeadLettered(t *testing.T) {
	const good, failing = `{"id":"m1","account":"ann","cents":100}`, `{"id":"m1","account":"bob","cents":100}`
	for name, c := range map[string]struct {
		message string
		kills   []string
		applied bool
	}{
		"killed before the work":      {good, []string{"before"}, true},
		"killed in the work":          {good, []string{"in"}, true},
		"killed after the work":       {good, []string{"after"}, true},
		"killed after, too often":     {good, []string{"after", "after", "after", "after", "after"}, true},
		"the work kills every time":   {good, []string{"in", "in", "in", "in", "in"}, false},
		"the work always fails":       {failing, nil, false},
		"killed after dead-lettering": {failing, []string{"dead-lettered"}, false},
		"not JSON":                    {`{`, nil, false},
		"no ID":                       {`{"account":"ann","cents":100}`, nil, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
			defer cancel()
			dir := t.TempDir()
			db, _, err := openDatabase(ctx, dir)
			require.NoError(t, err)
			broker, err := startBroker(dir)
			require.NoError(t, err)
			defer broker.Shutdown()
			conn, err := nats.Connect(broker.ClientURL())
			require.NoError(t, err)
			defer conn.Close()
			b, err := connect(ctx, conn, testAckWait)
			require.NoError(t, err)
			require.NoError(t, b.publish(ctx, c.message))

			process := func(point string) *exec.Cmd {
				cmd := exec.CommandContext(ctx, os.Args[0])
				cmd.Env = append(os.Environ(), "INBOX_BROKER="+broker.ClientURL(), "INBOX_DIR="+dir, "INBOX_KILL="+point)
				return cmd
			}
			for _, point := range c.kills {
				output, err := process(point).CombinedOutput()
				require.ErrorContains(t, err, "killed", "%s", output)
				require.NoError(t, ctx.Err())
			}
			survivor := process("never")
			require.NoError(t, survivor.Start())
			defer func() { cancel(); _ = survivor.Wait() }()
			require.NoError(t, b.waitUntilEmpty(ctx), "the message is delivered without end")

			var ann Account
			require.NoError(t, db.Take(&ann).Error)
			letters, err := b.listDeadLetters(ctx)
			require.NoError(t, err)
			if c.applied {
				assert.EqualValues(t, 100, ann.Cents)
				assert.Empty(t, letters)
			} else {
				assert.Zero(t, ann.Cents)
				assert.Equal(t, []string{c.message}, letters)
			}
		})
	}
}
