package idempotency

import (
	"crypto/aes"
	"crypto/cipher"
	"errors"
	"fmt"
)

// Cipher encrypts stored values. It has the shape of Tink's AEAD, and must be safe for
// concurrent use. associatedData names the record and the kind of value, and must be
// authenticated, so that a value which was altered or moved does not decrypt.
type Cipher interface {
	Encrypt(plaintext, associatedData []byte) ([]byte, error)
	Decrypt(ciphertext, associatedData []byte) ([]byte, error)
}

// AESGCM returns a Cipher that encrypts with the first key and decrypts with any of them.
// Each key has 16, 24 or 32 random bytes. Nonces are random, so replace a key before it has
// encrypted 2^32 values: deploy the new key last in the list, and then move it first.
func AESGCM(keys ...[]byte) (Cipher, error) {
	if len(keys) == 0 {
		return nil, errors.New("idempotency: AESGCM needs at least one key")
	}
	ring := make(keyRing, len(keys))
	for i, key := range keys {
		block, err := aes.NewCipher(key)
		if err != nil {
			return nil, fmt.Errorf("idempotency: AESGCM key %d has %d bytes, and must have 16, 24 or 32", i+1, len(key))
		}
		if ring[i], err = cipher.NewGCMWithRandomNonce(block); err != nil {
			return nil, fmt.Errorf("idempotency: AESGCM: %w", err)
		}
	}
	return ring, nil
}

type keyRing []cipher.AEAD

func (r keyRing) Encrypt(plaintext, associatedData []byte) ([]byte, error) {
	return r[0].Seal(nil, nil, plaintext, associatedData), nil //nolint:gosec // This AEAD makes its own random nonce.
}

func (r keyRing) Decrypt(ciphertext, associatedData []byte) (plaintext []byte, err error) {
	for _, key := range r {
		if plaintext, err = key.Open(nil, nil, ciphertext, associatedData); err == nil {
			break
		}
	}
	return plaintext, err
}
