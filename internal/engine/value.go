package engine

import (
	"errors"
	"fmt"

	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

// Cipher encrypts stored values.
type Cipher interface {
	Encrypt(plaintext, associatedData []byte) ([]byte, error)
	Decrypt(ciphertext, associatedData []byte) ([]byte, error)
}

// Value is the content of a record's Result, before encryption.
type Value struct {
	Data []byte
	// Resumable means that the next attempt continues from Data, as a flow does from its
	// journal. Data then includes the members of a Note.
	Resumable bool
	// Format is the oldest record format that can hold Data. It may be 0.
	Format int16
	// Attachments is that of the Note in Data. NewAttachment, if it is set, is the data of its
	// last row, which an update writes together with the value.
	Attachments   Attachments
	NewAttachment []byte
}

// From format 2 on, the first byte of a record's Result holds at least one of these flags.
const (
	flagEncrypted byte = 1 << iota
	flagResumable
)

var (
	// ErrUndecryptable means that a stored value cannot be decrypted. It is also ErrUnavailable,
	// because an instance with the right key can serve the same call.
	ErrUndecryptable = fmt.Errorf("%w: the stored value does not decrypt with the keys of Options.Cipher", repository.ErrUnavailable)

	// errEncrypt is also ErrUnavailable, because a cipher may depend on a remote key service.
	errEncrypt = fmt.Errorf("%w: Options.Cipher could not encrypt", repository.ErrUnavailable)
)

// IsResumable reports whether r's value is Resumable. r must have been read with its result.
func IsResumable(r *model.Record) bool {
	return r.Version >= model.Format2 && len(r.Result) > 0 && r.Result[0]&flagResumable != 0
}

// checkFormat rejects a record that a later release wrote.
func checkFormat(r *model.Record) error {
	if r.Version > model.Version {
		return fmt.Errorf("idempotency: the key's record has format %d, and this release reads up to %d", r.Version, model.Version)
	}
	return nil
}

// SealValue stores v in r, whose Outcome must already be set. After an error r is unchanged.
func (s *shared) SealValue(r *model.Record, v Value) (err error) {
	var flags byte
	if v.Resumable {
		flags |= flagResumable
	}
	if s.Cipher != nil && (len(v.Data) > 0 || r.Outcome.HasValue()) {
		flags |= flagEncrypted
		v.Data, err = s.Cipher.Encrypt(v.Data, buildAssociatedData(r, flags))
		if err != nil {
			return fmt.Errorf("%w: %w", errEncrypt, err)
		}
	}
	if flags == 0 {
		r.Version, r.Result = model.Format1, v.Data
	} else {
		r.Version, r.Result = max(model.Format2, v.Format), append([]byte{flags}, v.Data...)
	}
	return nil
}

// OpenValue returns the data that SealValue stored in r. Callers must not change it.
func (s *shared) OpenValue(r *model.Record) ([]byte, error) {
	if err := checkFormat(r); err != nil {
		return nil, err
	}
	if r.Version < model.Format2 {
		return r.Result, nil
	}
	validFlags := flagEncrypted
	if r.Outcome == model.NoOutcome {
		validFlags |= flagResumable
	}
	if len(r.Result) == 0 || r.Result[0] == 0 || r.Result[0]&^validFlags != 0 {
		return nil, wrapError("read", fmt.Errorf("%w: its flags are damaged", ErrUndecryptable))
	}
	flags, data := r.Result[0], r.Result[1:]
	if flags&flagEncrypted == 0 {
		return data, nil
	}
	err := errors.New("no cipher is set")
	if s.Cipher != nil {
		data, err = s.Cipher.Decrypt(data, buildAssociatedData(r, flags))
	}
	if err != nil {
		return nil, wrapError("read", fmt.Errorf("%w: %w", ErrUndecryptable, err))
	}
	return data, nil
}

// buildAssociatedData binds a ciphertext to its key and its kind, so that it cannot be moved to
// another row. It leaves out the owner token, which changes while the value does not.
func buildAssociatedData(r *model.Record, flags byte) []byte {
	return append(r.ID[:len(r.ID):len(r.ID)], byte(r.Outcome), flags)
}
