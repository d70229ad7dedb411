package redisrepo

import (
	"cmp"
	_ "embed" // The scripts are embedded.
	"encoding/binary"
	"errors"
	"strconv"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

var (
	//go:embed record.lua
	recordLua string
	//go:embed complete.lua
	completeLua string
	//go:embed put.lua
	putLua string
	//go:embed swap.lua
	swapLua string
	//go:embed get.lua
	getLua string
	//go:embed scan.lua
	scanLua string
	//go:embed purge.lua
	purgeLua string
	//go:embed probe.lua
	probeLua string

	putScript   = newScript(completeLua+recordLua+putLua, true)
	swapScript  = newScript(recordLua+swapLua, true)
	getScript   = newScript(recordLua+getLua, true)
	scanScript  = newScript(recordLua+scanLua, false)
	purgeScript = newScript(recordLua+purgeLua, false)
	probeScript = newScript(recordLua+probeLua, false)
)

// script is a Lua script that takes any number of keys and replies to each.
type script struct {
	source, hash string
	// replicated means that callers act on the replies, so the replicas must have
	// everything that the script wrote or read.
	replicated bool
	// args are the arguments that apply to all keys, for a script that has none for each key.
	args []any
}

func newScript(source string, replicated bool) script {
	return script{source: source, hash: redis.NewScript(source).Hash(), replicated: replicated}
}

// operation is a script's work on one key.
type operation struct {
	id  model.ID
	key string
	// record is what the operation tries to write, if anything.
	record *model.Record
	// condition ends the record's parameters in swap.lua.
	condition []byte
	// set is tried before the script.
	set plainSet

	answered bool
	entry    repository.Entry
}

func (r *Repository) newOperation(id model.ID, record *model.Record) operation {
	return operation{id: id, key: r.key(id), record: record}
}

// appendArgs appends the value and the parameters that record.lua describes. A result is prepared
// for complete.lua: it gets its reservation's creation time, and its parameters end with its TTL.
func (op *operation) appendArgs(args []any, now int64, hasTestClock bool) []any {
	stored := toStored(op.record, now)
	parameters := append(binary.BigEndian.AppendUint64(make([]byte, 0, 32), uint64(stored.StampedAt)), op.condition...)
	isResult := op.condition == nil && stored.State == model.Done && !stored.Reserves()
	if isResult && stored.StampedAt == op.record.StampedAt && !hasTestClock {
		stored.CreatedAt = min(stored.CreatedAt, cmp.Or(op.record.FirstStampedAt, stored.CreatedAt))
		parameters = strconv.AppendInt(parameters, computePX(&stored), 10)
	}
	return append(args, appendRecord(nil, &stored), parameters)
}

var errBadReply = errors.New("the server's reply to a script has an unknown form")

// readScriptReply takes the operation's answer from a script's reply, which record.lua describes.
func (op *operation) readScriptReply(reply any) error {
	const timeSize = 8
	text, ok := reply.(string)
	switch {
	case ok && text == "":
		op.answer(repository.Entry{})
		return nil
	case text == "w" && op.record != nil:
		op.answerWritten()
		return nil
	case len(text) < timeSize:
		return errBadReply
	}
	b := []byte(text)
	now := int64(binary.BigEndian.Uint64(b))
	record, err := decode(op.id, b[timeSize:])
	if err == nil {
		restoreQueue(record)
		op.answer(repository.Entry{Record: record, Now: now})
	}
	return err
}

func (op *operation) answer(e repository.Entry) { op.entry, op.answered = e, true }

func (op *operation) answerWritten() { op.answer(repository.Written(op.record)) }
