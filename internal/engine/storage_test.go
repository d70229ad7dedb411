package engine

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency/model"
	"github.com/idempotency/idempotency/repository"
)

func TestCanReusePut_OnlyForAnotherOwnersReservation(t *testing.T) {
	completion := &model.Record{Owner: model.Token{1}, State: model.Done, Attempt: 1, ExpiresAt: 100}
	duplicate := &model.Record{Owner: model.Token{2}, State: model.Running, Attempt: 1, ExpiresAt: 100}
	found := repository.Entry{Record: completion}

	assert.True(t, canReusePut(found, duplicate))
	assert.False(t, canReusePut(found, completion), "a completion that is sent again must reach the server")
	assert.False(t, canReusePut(repository.Entry{}, duplicate))
}
