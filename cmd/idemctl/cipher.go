package main

import (
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/idempotency/idempotency"
)

const cipherKeysVariable = "IDEMPOTENCY_CIPHER_KEYS"

// loadCipher returns the cipher for the keys in the key file or the environment, or nil if there
// are none. No flag takes a key, because other users can read a process's arguments.
func (t *tool) loadCipher() (idempotency.Cipher, error) {
	text, source := os.Getenv(cipherKeysVariable), cipherKeysVariable
	if t.cipherKeysFile != "" {
		data, err := readFile(t.cipherKeysFile)
		if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
			err = pathErr.Err // The path is left out, in case a key was typed in its place.
		}
		if err != nil {
			return nil, fmt.Errorf("--cipher-keys-file: %w", err)
		}
		text, source = string(data), "--cipher-keys-file"
	} else if text == "" {
		return nil, nil
	}
	var keys [][]byte
	for i, word := range strings.Fields(strings.ReplaceAll(text, ",", " ")) {
		key, err := hex.DecodeString(word)
		if err != nil {
			key, err = base64.StdEncoding.DecodeString(word)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: key %d is neither hexadecimal nor base64", source, i+1)
		}
		keys = append(keys, key)
	}
	cipher, err := idempotency.AESGCM(keys...)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", source, err)
	}
	return cipher, nil
}
