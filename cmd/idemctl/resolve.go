package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/response"
)

// resolveFlags holds the flags of the resolve command.
type resolveFlags struct {
	free, done, resume, replace, force bool
	ttl                                time.Duration
	errorMessage                       string
	completeStep, failStep             string
	answer

	// These select several keys.
	filter      recordFilter
	stdinFormat string
	all, yes    bool
}

func (t *tool) newResolveCommand() *cobra.Command {
	var r resolveFlags
	c := &cobra.Command{
		Use:   "resolve [KEY] (--free | --done | --resume | --replace | --complete-step STEP | --fail-step STEP)",
		Short: "Free keys, mark them done or resume their flows, once you know what their work did",
		Long: `Free keys, mark them done or resume their flows, once you know what their work did.

With no KEY, it prints the abandoned keys that --label, --cause, --older-than, --stdin or --all
select, and changes them only with --yes.`,
		Example: `  idemctl resolve order-42 --scope ann --free
  idemctl resolve order-42 --scope ann --done --result '{"receipt":"r-1"}'
  idemctl resolve order-42 --scope ann --done --error 'card declined'
  idemctl resolve order-42 --scope ann --done --status 201 --header 'Location: /payments/1' --body @payment.json
  idemctl resolve order-42 --scope ann --done --grpc-status FAILED_PRECONDITION --grpc-message 'card declined'
  idemctl resolve order-42 --scope ann --replace --result '{"receipt":"r-2"}'
  idemctl resolve order-42 --scope ann --scope checkout --resume
  idemctl resolve order-42 --scope ann --scope checkout --complete-step confirm --result '"r-1"'
  idemctl resolve order-42 --scope ann --scope checkout --fail-step confirm --error 'cancelled by support'
  idemctl resolve --label charge --cause 'connection refused' --free --yes
  idemctl resolve --scope ann --stdin --free --yes < keys.txt`,
		Args: cobra.MaximumNArgs(1),
	}
	flags := c.Flags()
	flags.BoolVar(&r.free, "free", false, "the work did not happen: let a retry run it")
	flags.BoolVar(&r.done, "done", false, "the work happened: never run it again, and replay the answer if you give one")
	flags.BoolVar(&r.resume, "resume", false, "let an abandoned flow go on from the step that it is stuck in")
	flags.BoolVar(&r.replace, "replace", false, "replace the answer of a key that is already done")
	flags.StringVar(&r.completeStep, "complete-step", "", "give --result to the step that a flow is waiting or stuck in")
	flags.StringVar(&r.failStep, "fail-step", "", "give --error to that step, so that the flow's compensation runs")
	flags.BoolVar(&r.force, "force", false, "store the answer even if it does not seem to suit the key's caller")
	flags.DurationVar(&r.ttl, "ttl", 0, "with --done, how long to keep the key (default forever)")
	flags.StringVar(&r.result, "result", "", "for Do, DoTx or a flow: the result as JSON, or @file")
	flags.StringVar(&r.errorMessage, "error", "", "for Do, DoTx or a flow: the message of a final error, such as a decline")
	flags.IntVar(&r.status, "status", 0, "for HTTP: the status")
	flags.StringArrayVar(&r.headers, "header", nil, "for HTTP or gRPC: a header, as 'Name: value'; it may be repeated")
	flags.StringVar(&r.body, "body", "", "for HTTP, the body; for gRPC, the reply in protobuf's binary form; text or @file")
	flags.StringVar(&r.grpcStatus, "grpc-status", "", "for gRPC: the code, such as NOT_FOUND or 5")
	flags.StringVar(&r.grpcMessage, "grpc-message", "", "for gRPC: the message of a status other than OK")
	flags.StringVar(&r.grpcType, "grpc-type", "", "for gRPC: the full name of the reply's type, such as shop.v1.Payment")
	r.filter.addFlags(flags)
	flags.StringVar(&r.stdinFormat, "stdin", "", "select the keys on standard input: one of --scope a line, or with =json the output of list --json")
	flags.Lookup("stdin").NoOptDefVal = linesFormat
	flags.BoolVar(&r.all, "all", false, "select every abandoned key in --scope and the scopes inside it")
	flags.BoolVar(&r.yes, "yes", false, "change the selected keys")
	c.MarkFlagsOneRequired("free", "done", "resume", "replace", "complete-step", "fail-step", "status", "grpc-status")
	for _, flag := range []string{"free", "done", "resume", "replace", "ttl"} {
		c.MarkFlagsMutuallyExclusive("complete-step", "fail-step", flag)
	}
	c.MarkFlagsMutuallyExclusive("replace", "ttl")
	c.MarkFlagsMutuallyExclusive("replace", "error")
	for _, flag := range []string{"done", "replace", "force", "ttl", "result", "error", "status", "header", "body", "grpc-status", "grpc-message", "grpc-type"} {
		c.MarkFlagsMutuallyExclusive("free", "resume", flag)
	}
	c.RunE = t.withStore(&r.ttl, func(ctx context.Context, s *idempotency.Store, args []string) error {
		r.hasStatus = flags.Changed("status")
		selectsMany := r.all || r.stdinFormat != "" || r.filter != recordFilter{}
		switch {
		case selectsMany == (len(args) == 1):
			return errors.New("give either one KEY, or some of --label, --cause, --older-than, --stdin and --all")
		case r.filter.olderThan < 0:
			return fmt.Errorf("--older-than must not be negative, got %v", r.filter.olderThan)
		case selectsMany && (r.replace || r.completeStep+r.failStep != ""):
			return errors.New("--replace, --complete-step and --fail-step take one KEY")
		case selectsMany:
			return t.resolveMany(ctx, s, r)
		}
		status, err := t.resolveOne(ctx, s, args[0], r)
		if err != nil {
			return err
		}
		return t.print(map[string]string{"key": args[0], "status": status}, []string{formatCell(args[0]) + " is " + status})
	})
	return c
}

// change is what the flags say to do with a key.
type change struct {
	resolution idempotency.Resolution
	// status is the word for a key after the change.
	status string
	// result is the encoded answer, and caller is who can replay it. They are empty if there is none.
	result idempotency.Raw
	caller caller
}

// The values of change.status.
const (
	releasedStatus = string(idempotency.StatusReleased)
	doneStatus     = string(idempotency.StatusDone)
	resumedStatus  = "resumed"
)

func (r resolveFlags) buildChange() (change, error) {
	result, given, err := r.encode()
	switch {
	case err != nil:
		return change{}, err
	case r.free:
		return change{resolution: idempotency.ResolveFree(), status: releasedStatus}, nil
	case r.resume:
		return change{resolution: idempotency.ResolveResume(), status: resumedStatus}, nil
	case result == nil && r.replace:
		return change{}, errors.New("--replace needs the new answer: --result, --status or --grpc-status")
	case result == nil && !r.done:
		return change{}, errors.New("give --free, --done, --resume or --replace")
	case result != nil && r.errorMessage != "":
		return change{}, errors.New("give one kind of answer: --error, --result, --status or --grpc-status")
	case r.errorMessage != "":
		return change{resolution: idempotency.ResolveFinal(errors.New(r.errorMessage)), status: doneStatus, caller: codeCaller}, nil
	case given == codeCaller && !json.Valid(result) && !r.force:
		return change{}, errors.New("the result is not valid JSON, in which a string needs its quotes: add --force if the service has a codec of its own")
	}
	return change{resolution: idempotency.ResolveDone(result), status: doneStatus, result: result, caller: given}, nil
}

// checkRecord returns the reason why the store would reject c for r, if there is one.
func (c change) checkRecord(r idempotency.Record) error {
	switch expected := findCaller(r); {
	case r.Encrypted:
		return engine.ErrUndecryptable
	case c.status == releasedStatus && r.Flow != nil:
		return errors.New("a flow cannot be freed, since its steps would run again: use --resume or --done")
	case c.status == resumedStatus && r.Flow == nil:
		return errors.New("only a flow can be resumed: use --free or --done")
	case c.caller != unknownCaller && expected != unknownCaller && expected != c.caller:
		return fmt.Errorf("the key's caller could not replay that answer, because it seems to be %s", expected)
	}
	return nil
}

// resolveOne changes one key, and returns the word for its new status.
func (t *tool) resolveOne(ctx context.Context, s *idempotency.Store, key string, r resolveFlags) (string, error) {
	if r.completeStep+r.failStep != "" {
		return resumedStatus, resolveStep(ctx, s, key, r)
	}
	c, err := r.buildChange()
	switch {
	case err != nil:
		return "", err
	case r.free:
		return c.status, s.Free(ctx, key)
	case r.resume:
		return c.status, s.Resume(ctx, key)
	}
	record, err := s.Get(ctx, key)
	if err != nil {
		return "", err
	}
	switch isDone, kindErr := record.Status == idempotency.StatusDone, c.checkRecord(record); {
	case isDone && !r.replace:
		return "", fmt.Errorf("%s is already done: use --replace to correct its answer", formatCell(key))
	case !isDone && r.replace:
		return "", fmt.Errorf("%s is %s, so it has no answer to replace", formatCell(key), record.Status)
	case kindErr != nil && (!r.force || c.result == nil):
		return "", kindErr
	case kindErr != nil: // The store takes an answer of another kind only for a key that has none.
		if err := clearResult(ctx, s, key, isDone); err != nil {
			return "", err
		}
		return c.status, s.ReplaceResult(ctx, key, c.result)
	case c.caller != unknownCaller && findCaller(record) == unknownCaller && !r.force:
		fmt.Fprintf(t.errOut, "idemctl: the record does not name its caller, which is taken to be %s; --replace --force corrects that\n", c.caller.name())
	}
	if r.replace {
		return c.status, s.ReplaceResult(ctx, key, c.result)
	}
	return c.status, s.Resolve(ctx, key, c.resolution)
}

// resolveStep supplies the outcome of one step of a flow.
func resolveStep(ctx context.Context, s *idempotency.Store, key string, r resolveFlags) error {
	r.done = true // A step takes the same answers as a key.
	c, err := r.buildChange()
	switch {
	case err != nil:
		return err
	case r.failStep != "" && r.errorMessage != "":
		return s.FailStep(ctx, key, r.failStep, errors.New(r.errorMessage))
	case r.completeStep != "" && r.result != "":
		return s.CompleteStep(ctx, key, r.completeStep, c.result)
	}
	return errors.New("--complete-step needs --result, and --fail-step needs --error")
}

func clearResult(ctx context.Context, s *idempotency.Store, key string, isDone bool) error {
	if isDone {
		return s.ReplaceResult(ctx, key, nil)
	}
	return s.MarkDone(ctx, key, nil)
}

// caller is the kind of code that holds a key, with the flags that make an answer for it.
type caller string

const (
	unknownCaller caller = ""
	codeCaller    caller = "Do, DoTx or a flow: use --result or --error"
	httpCaller    caller = "an HTTP client: use --status, --header and --body"
	grpcCaller    caller = "a gRPC client: use --grpc-status"
)

func (c caller) name() string {
	name, _, _ := strings.Cut(string(c), ":")
	return name
}

func findCaller(r idempotency.Record) caller {
	switch {
	case r.Kind == response.KindHTTP:
		return httpCaller
	case r.Kind == response.KindGRPC:
		return grpcCaller
	case r.Replayable, r.Flow != nil, r.Label+r.TraceID+r.Cause != "":
		return codeCaller
	}
	return unknownCaller
}
