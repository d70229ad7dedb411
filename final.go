package idempotency

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

// FinalError is a failure that is stored and replayed, like a value. fn may return one
// itself, or make one with Final.
//
// A replay has the same Message and Detail. errors.Is finds in it the errors that the first
// one wrapped, which it recognises by their type and text. errors.As does not find them, so
// put whatever a program needs from their fields in Detail.
type FinalError struct {
	Message string
	// Detail is for what a program needs from the failure, such as a code.
	Detail []byte

	cause error // It is nil in a replay.
	// causeDigests identify the causes of a replay; see appendCauseDigests.
	causeDigests []string
	// matchesQuotes is set in the replay of a record that does not list all its causes.
	matchesQuotes bool
	// committed means that a retry is known to get this error.
	committed bool
}

func (e *FinalError) Error() string { return e.Message }
func (e *FinalError) Unwrap() error { return e.cause }

// Is reports whether target was among the causes of a replayed error.
func (e *FinalError) Is(target error) bool {
	switch {
	case e.cause != nil || isCallError(target):
		return false
	case e.matchesQuotes:
		return quotesText(e.Message, target.Error()) || slices.Contains(e.causeDigests, digestText(target.Error()))
	}
	return slices.Contains(e.causeDigests, digestCause(target))
}

// quotesText reports whether message has text as a clause of its own, as "card: declined" has
// "declined", and "not declined" has not.
func quotesText(message, text string) bool {
	inWord := func(r rune, _ int) bool { return unicode.IsLetter(r) || unicode.IsDigit(r) || r == '_' || r == '-' }
	for from := 0; text != ""; {
		at := strings.Index(message[from:], text)
		if at < 0 {
			break
		}
		before, after := strings.TrimRight(message[:from+at], " "), strings.TrimLeft(message[from+at+len(text):], " ")
		if !inWord(utf8.DecodeLastRuneInString(before)) && !inWord(utf8.DecodeRuneInString(after)) {
			return true
		}
		from += at + 1
	}
	return false
}

func digestText(text string) string { return fmt.Sprintf("%.8x", sha256.Sum256([]byte(text))) }
func digestCause(err error) string  { return digestText(fmt.Sprintf("%T\x00%s", err, err.Error())) }

// appendCauseDigests appends two digests for each error in err's tree. digestCause is the one
// that a replay matches. An earlier release, which runs beside this one during a rolling
// deploy, matches digestText.
//
//nolint:errorlint // it walks the tree itself
func appendCauseDigests(digests []string, err error) (_ []string, complete bool) {
	causes, complete := unwrapAll(err), true
	switch e := err.(type) {
	case isolatedError:
		causes = []error{e.err}
	case *FinalError:
		digests, complete = append(digests, e.causeDigests...), !e.matchesQuotes
	default:
		digests = append(digests, digestCause(err), digestText(err.Error()))
	}
	for _, cause := range causes {
		var causeComplete bool
		digests, causeComplete = appendCauseDigests(digests, cause)
		complete = complete && causeComplete
	}
	return digests, complete
}

const (
	// digestSeparator comes before each digest that follows a stored message.
	digestSeparator = "\x00cause:"
	// completeMarker stands among the digests if they list every cause.
	completeMarker = "all"
)

// newStoredFinal returns the error that both the first caller and a replay get for err, in
// which final is the mark that counts. It has err's whole message.
func newStoredFinal(err error, final *FinalError) *FinalError {
	// A message that quotes a client's text must not be able to add a cause.
	message := strings.ReplaceAll(err.Error(), digestSeparator, "\ufffd"+digestSeparator[1:])
	return &FinalError{Message: message, Detail: final.Detail, cause: isolateError(err)}
}

// encode returns the length of the message and its digests as a uvarint, those, and the detail.
func (e *FinalError) encode() []byte {
	parts, complete := appendCauseDigests([]string{e.Message}, e)
	if complete {
		parts = append(parts, completeMarker)
	}
	message := strings.Join(parts, digestSeparator)
	return append(append(binary.AppendUvarint(nil, uint64(len(message))), message...), e.Detail...)
}

func decodeFinal(data []byte) (*FinalError, error) {
	size, n := binary.Uvarint(data)
	if n <= 0 || size > uint64(len(data)-n) {
		return nil, errors.New("the stored error is truncated")
	}
	parts := strings.Split(string(data[n:][:size]), digestSeparator)
	digests := slices.DeleteFunc(slices.Clone(parts[1:]), func(part string) bool { return part == completeMarker })
	return &FinalError{
		Message: parts[0], Detail: append([]byte(nil), data[n:][size:]...),
		causeDigests: append([]string(nil), digests...), matchesQuotes: len(digests) == len(parts)-1,
	}, nil
}
