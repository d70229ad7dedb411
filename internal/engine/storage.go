package engine

import (
	"context"
	"errors"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// batchers group the calls outside transactions. Renewals are swaps, so they never queue
// behind large results.
type batchers struct {
	puts  *batch.Batcher[model.ID, *model.Record, repository.Entry]
	swaps *batch.Batcher[model.ID, repository.Change, repository.Entry]
	gets  *batch.Batcher[model.ID, model.ID, repository.Entry]
}

func newBatchers(repo repository.Repository) batchers {
	var batching repository.Batching
	if sizer, ok := repo.(repository.BatchSizer); ok {
		batching = sizer.Batching()
	}
	return batchers{
		puts: batch.New(batch.Config[model.ID, *model.Record, repository.Entry]{
			Send: func(ctx context.Context, records []*model.Record) ([]repository.Entry, error) {
				return repo.Put(ctx, records)
			},
			Key:           func(r *model.Record) model.ID { return r.ID },
			ClassifyError: classifyBatchError,
			Size:          func(r *model.Record) int { return len(r.Result) },
			CanReuse:      canReusePut,
			IsUrgent:      func(r *model.Record) bool { return !r.Reserves() },
			Serial:        batching.Serial,
			Sizes:         batching.Sizes,
		}),
		swaps: batch.New(batch.Config[model.ID, repository.Change, repository.Entry]{
			Send: func(ctx context.Context, changes []repository.Change) ([]repository.Entry, error) {
				return repo.Swap(ctx, changes)
			},
			Key:           func(c repository.Change) model.ID { return c.Next.ID },
			ClassifyError: classifyBatchError,
			Size:          func(c repository.Change) int { return len(c.Next.Result) },
			Serial:        batching.Serial,
		}),
		gets: batch.New(batch.Config[model.ID, model.ID, repository.Entry]{
			Send:          func(ctx context.Context, ids []model.ID) ([]repository.Entry, error) { return repo.Get(ctx, ids) },
			Key:           func(id model.ID) model.ID { return id },
			ClassifyError: classifyBatchError,
			CanReuse:      func(repository.Entry, model.ID) bool { return true },
		}),
	}
}

func classifyBatchError(err error) batch.ErrorKind {
	switch {
	case isUnavailable(err):
		return batch.ServerError
	case isLocked(err):
		return batch.LockError
	default:
		return batch.RequestError
	}
}

func isUnavailable(err error) bool { return errors.Is(err, repository.ErrUnavailable) }
func isLocked(err error) bool      { return errors.Is(err, repository.ErrLocked) }

// canReusePut reports whether found, which an earlier Put returned, also answers the Put of
// r. Only another owner's reservation may reuse it. An owner's own write is always sent,
// because a server can show a record that its standby does not have yet.
func canReusePut(found repository.Entry, r *model.Record) bool {
	return r.Reserves() && found.Blocks(r) && found.Owner != r.Owner
}

// GetAll reads records, and returns them in the order of ids.
func (e *Engine) GetAll(ctx context.Context, ids ...model.ID) ([]repository.Entry, error) {
	if e.tx != nil {
		entries, err := e.tx.Get(ctx, ids)
		return entries, wrapError("read", err)
	}
	result, err := e.gets.Do(ctx, ids...)
	return result.Responses, wrapError("read", err)
}

// Get reads one record.
func (e *Engine) Get(ctx context.Context, id model.ID) (repository.Entry, error) {
	return firstEntry(e.GetAll(ctx, id))
}

// putAll writes records. After an error, inDoubt lists those that may have been written.
func (e *Engine) putAll(ctx context.Context, records ...*model.Record) (entries []repository.Entry, inDoubt []*model.Record, err error) {
	if e.tx != nil {
		entries, err = e.tx.Put(ctx, records) // A failure rolls them all back.
		return entries, nil, err
	}
	result, err := e.puts.Do(ctx, records...)
	return result.Responses, result.InDoubt, err
}

func (e *Engine) put(ctx context.Context, r *model.Record) (repository.Entry, error) {
	entries, _, err := e.putAll(ctx, r)
	return firstEntry(entries, err)
}

func (e *Engine) swapAll(ctx context.Context, changes ...repository.Change) ([]repository.Entry, error) {
	if e.tx != nil {
		return e.tx.Swap(ctx, changes)
	}
	result, err := e.swaps.Do(ctx, changes...)
	return result.Responses, err
}

func (e *Engine) swap(ctx context.Context, change repository.Change) (repository.Entry, error) {
	return firstEntry(e.swapAll(ctx, change))
}

// replaceHeld returns the compare-and-swap that replaces a record of the caller's own by next.
func replaceHeld(held, next *model.Record) repository.Change {
	return repository.Change{Expect: repository.Expect{Owner: held.Owner, State: held.State}, Next: next}
}

// replaceFound returns the compare-and-swap that replaces a record that was read by next. It
// also fails if an expired lease has been renewed since.
func replaceFound(found repository.Entry, next *model.Record) repository.Change {
	return repository.Change{Expect: repository.Expect{Owner: found.Owner, State: found.State, Lapsed: found.Lapsed()}, Next: next}
}

func firstEntry(entries []repository.Entry, err error) (repository.Entry, error) {
	if err != nil {
		return repository.Entry{}, err
	}
	return entries[0], nil
}
