package main

import (
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// runMainVariable makes the test binary run as idemctl.
const runMainVariable = "IDEMCTL_TEST_RUN_MAIN"

func TestMain(m *testing.M) {
	if os.Getenv(runMainVariable) != "" {
		main()
	}
	m.Run()
}

func TestMain_InterruptEndsBlockedRead(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("Windows cannot send an interrupt to another process")
	}
	command := exec.CommandContext(t.Context(), os.Args[0], "list", "--cipher-keys-file", "/dev/stdin")
	command.Env = append(os.Environ(), runMainVariable+"=1")
	stdin, err := command.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, command.Start())
	// This exceeds the pipe's buffer, so the process is reading once the write returns.
	_, err = io.WriteString(stdin, strings.Repeat(" ", 512<<10))
	require.NoError(t, err)

	require.NoError(t, command.Process.Signal(os.Interrupt))
	timeout := time.AfterFunc(30*time.Second, func() { _ = command.Process.Kill() })
	defer timeout.Stop()
	require.EqualError(t, command.Wait(), "exit status 1")
}

func TestRun_RejectsEmptyFlag(t *testing.T) {
	store := openStore(t, nil)
	_, _ = attemptKey(t, store, "k", errLost)
	for _, flag := range []string{"--result", "--grpc-status", "--url", "--table"} {
		assert.Contains(t, runCommand(t, 1, "resolve", "k", "--done", flag, ""), flag+" is empty")
	}
	assert.Contains(t, runCommand(t, 1, "resolve", "k", "--done", "--status", "0"), "between 200")
	assert.Contains(t, runCommand(t, 1, "resolve", "k", "--done", "--force", "--result", "@"+writeFile(t, "")), "is empty")
	assert.Contains(t, runCommand(t, 1, "list", "--status", ""), "--status is empty")
	assert.Regexp(t, `STATUS +abandoned`, runCommand(t, 0, "show", "k"))
}

func TestRun_OnlyMigrateCreatesSQLiteFile(t *testing.T) {
	openStore(t, nil)
	path := filepath.Join(t.TempDir(), "mistyped.db")
	for _, url := range []string{"sqlite:" + path, "sqlite://" + path + "?_busy_timeout=1", "sqlite:file:" + path + "?cache=private"} {
		for _, args := range [][]string{{"list", "--url"}, {"verify", "--url"}, {"purge", "--url"}, {"import", "--from"}} {
			assert.Contains(t, runCommand(t, 1, append(args, url)...), "mistyped.db")
			require.NoFileExists(t, path)
		}
	}
	runCommand(t, 0, "migrate", "--url", "sqlite:"+path)
	runCommand(t, 0, "list", "--url", "sqlite:file:"+path+"?cache=private")
}

func TestParseLines_ReadsListsAsSaved(t *testing.T) {
	for _, test := range []struct{ name, text string }{
		{"LF", "é\nb c\n"},
		{"CRLF", "é\r\nb c\r\n"},
		{"CR", "é\rb c\r"},
		{"no final newline", "é\nb c"},
		{"blank lines", "\r\né\n \t\n\nb c\n\n"},
		{"byte order marks", "\ufeffé\r\n\ufeffb c\r\n"},
		{"UTF-16", "\xff\xfe\xe9\x00\r\x00\n\x00b\x00 \x00c\x00"},
	} {
		t.Run(test.name, func(t *testing.T) {
			var lines []string
			require.NoError(t, parseLines(iotest.OneByteReader(strings.NewReader(test.text)), func(line string) error {
				lines = append(lines, line)
				return nil
			}))
			assert.Equal(t, []string{"é", "b c"}, lines)
		})
	}
}
