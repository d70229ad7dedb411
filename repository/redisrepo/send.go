package redisrepo

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency/repository"
)

// replicaTimeout is how long one WAIT lasts. It is under go-redis's default read timeout.
const replicaTimeout = time.Second

var errNotReplicated = errors.New("too few replicas acknowledged the write")

// run carries out the operations with s, and returns their answers in order.
func (r *Repository) run(ctx context.Context, s script, ops []operation) ([]repository.Entry, error) {
	all := make([]*operation, len(ops))
	for i := range ops {
		all[i] = &ops[i]
	}
	err := r.runWithRetry(ctx, func() error {
		if !s.replicated || r.replicas == 0 {
			return r.send(ctx, r.client, s, all, 0)
		}
		if cluster, ok := r.client.(*redis.ClusterClient); ok {
			return r.sendToPrimaries(ctx, cluster, s, all)
		}
		return r.send(ctx, r.client, s, all, r.replicas)
	})
	if err != nil {
		return nil, err
	}
	entries := make([]repository.Entry, len(ops))
	for i := range ops {
		entries[i] = ops[i].entry
	}
	return entries, nil
}

// sendToPrimaries sends each primary its own operations. The cluster client's pipeline
// cannot be used with WAIT: it would send WAIT to any node, and would follow a
// redirection without it.
func (r *Repository) sendToPrimaries(ctx context.Context, cluster *redis.ClusterClient, s script, ops []*operation) error {
	shares := map[*redis.Client][]*operation{}
	for _, op := range ops {
		primary, err := cluster.MasterForKey(ctx, op.key)
		if err != nil {
			return err
		}
		shares[primary] = append(shares[primary], op)
	}
	var group errgroup.Group
	for primary, share := range shares {
		group.Go(func() error { return r.send(ctx, primary, s, share, r.replicas) })
	}
	return group.Wait()
}

// send makes round trips until every operation is answered. The usual number is one, or
// two if a SET was not enough.
func (r *Repository) send(ctx context.Context, client redis.UniversalClient, s script, ops []*operation, replicas int) error {
	trip := roundTrip{client: client, script: s, replicas: replicas, sets: make([]*operation, 0, len(ops))}
	for {
		trip.sets, trip.scripted, trip.keysPerScript = trip.sets[:0], nil, 1
		for _, op := range ops {
			switch {
			case op.answered:
			case op.set.cmd != nil:
				trip.sets = append(trip.sets, op)
			default:
				trip.scripted = append(trip.scripted, op)
			}
		}
		if len(trip.sets)+len(trip.scripted) == 0 {
			return nil
		}
		if r.multiKey.Load() {
			trip.keysPerScript = max(len(trip.scripted), 1)
		}
		if r.clock != nil {
			trip.testClock = fmt.Sprint(r.clock().UnixMicro())
		}
		switch err := trip.do(ctx); {
		case err == nil:
		case redis.HasErrorPrefix(err, "NOSCRIPT") && !trip.withSource: // The server is new or has restarted.
			trip.withSource = true
		case redis.HasErrorPrefix(err, "CROSSSLOT") && trip.keysPerScript > 1: // There are shards behind one address.
			r.multiKey.Store(false)
		case redis.HasErrorPrefix(err, "OOM") && len(trip.sets) > 0:
			// A full server refuses SET NX even on a key that exists. The script reads first.
		case redis.HasErrorPrefix(err, "syntax error") && len(trip.sets) > 0: // An older server has taken over.
			r.hasSetGet.Store(false)
		default:
			return err
		}
	}
}

// roundTrip is one pipeline: a SET for each operation that has one, the script for the
// others, and WAIT if there are replicas to wait for. go-redis sends a pipeline on
// one connection, and sends all of it again after a failure, so WAIT always follows the
// writes that it has to cover.
type roundTrip struct {
	client         redis.UniversalClient
	sets, scripted []*operation
	script         script
	withSource     bool // The script's text is sent, and not its hash.
	keysPerScript  int
	testClock      string
	replicas       int
}

// do sends the pipeline. It answers operations only if the whole of it succeeded.
func (t *roundTrip) do(ctx context.Context) error {
	cmds := make([]redis.Cmder, len(t.sets), len(t.sets)+2)
	for i, op := range t.sets {
		cmds[i], op.set.cmd = op.set.cmd, nil
	}
	var evals []*redis.Cmd
	for group := range slices.Chunk(t.scripted, t.keysPerScript) {
		eval := t.eval(ctx, group)
		evals, cmds = append(evals, eval), append(cmds, eval)
	}
	if err := t.exec(ctx, cmds); err != nil {
		return err
	}

	for i, op := range t.sets {
		op.readSetReply(cmds[i])
	}
	var replies []any
	for _, eval := range evals {
		group, _ := eval.Val().([]any)
		replies = append(replies, group...)
	}
	if len(replies) != len(t.scripted) {
		return errBadReply
	}
	for i, op := range t.scripted {
		if err := op.readScriptReply(replies[i]); err != nil {
			return err
		}
	}
	return nil
}

// exec sends cmds, followed by WAIT if it is needed.
func (t *roundTrip) exec(ctx context.Context, cmds []redis.Cmder) error {
	var wait *redis.IntCmd
	if t.replicas > 0 {
		wait = redis.NewIntCmd(ctx, "wait", t.replicas, replicaTimeout.Milliseconds())
		cmds = append(cmds, wait)
	}
	pipe := t.client.Pipeline()
	_ = pipe.BatchProcess(ctx, cmds...) // This only queues them.
	_, err := pipe.Exec(ctx)
	if errors.Is(err, redis.Nil) { // That is SET NX GET's success, and may hide a later command's error.
		err = nil
		if i := slices.IndexFunc(cmds, hasFailed); i >= 0 {
			err = cmds[i].Err()
		}
	}
	if err != nil || wait == nil {
		return err
	}
	if wait.Val() < int64(t.replicas) {
		return fmt.Errorf("%w: %d of the %d in Options.Replicas", errNotReplicated, wait.Val(), t.replicas)
	}
	return nil
}

func hasFailed(cmd redis.Cmder) bool { return cmd.Err() != nil && !errors.Is(cmd.Err(), redis.Nil) }

func (t *roundTrip) eval(ctx context.Context, ops []*operation) *redis.Cmd {
	args := append(make([]any, 0, 5+3*len(ops)), "evalsha", t.script.hash, len(ops))
	if t.withSource {
		args[0], args[1] = "eval", t.script.source
	}
	for _, op := range ops {
		args = append(args, op.key)
	}
	args = append(args, t.testClock, t.replicas > 0)
	args = append(args, t.script.args...)
	now := time.Now().UnixMicro()
	for _, op := range ops {
		if op.record != nil {
			args = op.appendArgs(args, now, t.testClock != "")
		}
	}
	cmd := redis.NewCmd(ctx, args...)
	cmd.SetFirstKeyPos(3)
	return cmd
}
