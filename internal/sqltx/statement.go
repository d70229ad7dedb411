package sqltx

import (
	"regexp"
	"slices"
	"strings"
	"unicode"
)

// statementKind says what an application's statement can do to its transaction.
type statementKind int

const (
	// kindOther may end the transaction without an error, as DDL or a procedure can.
	kindOther statementKind = iota
	// kindDML is one query, INSERT, UPDATE or DELETE.
	kindDML
	// kindSavepoint sets or releases a savepoint.
	kindSavepoint
	// kindRollbackTo rolls back to a savepoint.
	kindRollbackTo
	// kindTxControl begins, commits or rolls back a transaction.
	kindTxControl
)

var (
	// txControlPattern matches neither a rollback to a savepoint nor a block that starts with BEGIN.
	txControlPattern = regexp.MustCompile(
		`(?i)^(COMMIT\b|START\s+TRANSACTION\b|(BEGIN|END|ABORT|ROLLBACK)(\s+(WORK|TRAN|TRANSACTION))?\s*(;|$|AND\b))`)
	// diagnosticPattern matches a query that only reports on the statement before it.
	diagnosticPattern = regexp.MustCompile(`(?i)^(SELECT\s+(ROW_COUNT\(\)|@@ROWCOUNT)(\s+(AS\s+)?\w+)?|SHOW\s+WARNINGS)[\s;]*$`)
	// writingCTEPattern matches a data-modifying statement inside or after a common table expression.
	writingCTEPattern = regexp.MustCompile(`(?i)[()]\s*(INSERT\s+INTO|DELETE\s+FROM|MERGE\s+INTO|UPDATE\s+[^()]+?\sSET)\s`)

	writeKeywords = []string{"INSERT", "UPDATE", "DELETE", "MERGE", "REPLACE"}
)

func classifyStatement(query string) statementKind {
	query = trimPrefix(query)
	isSingle := !strings.Contains(strings.TrimRight(query, "; \t\r\n"), ";")
	switch {
	case isSingle && (hasKeyword(query, "SELECT", "WITH") || hasKeyword(query, writeKeywords...)):
		return kindDML
	case txControlPattern.MatchString(query):
		return kindTxControl
	case isSingle && hasKeyword(query, "SAVEPOINT", "SAVE", "RELEASE"):
		return kindSavepoint
	case isSingle && hasKeyword(query, "ROLLBACK"):
		return kindRollbackTo
	default:
		return kindOther
	}
}

// isWrite reports whether the text of query shows that it changes rows.
func isWrite(query string) bool {
	query = trimPrefix(query)
	return hasKeyword(query, writeKeywords...) || hasKeyword(query, "WITH") && writingCTEPattern.MatchString(query)
}

func isDiagnostic(query string) bool { return diagnosticPattern.MatchString(trimPrefix(query)) }

// trimPrefix removes the white space, parentheses and comments before query's first keyword.
// It stops at a comment that MySQL or MariaDB executes.
func trimPrefix(query string) string {
	for {
		query = strings.TrimLeft(query, "(; \t\r\n")
		switch {
		case strings.HasPrefix(query, "--"), strings.HasPrefix(query, "#"):
			_, query, _ = strings.Cut(query, "\n")
		case strings.HasPrefix(query, "/*") && !strings.HasPrefix(query, "/*!") && !strings.HasPrefix(query, "/*M!"):
			_, query, _ = strings.Cut(query[2:], "*/")
		default:
			return query
		}
	}
}

// hasKeyword reports whether the first word of query is one of keywords.
func hasKeyword(query string, keywords ...string) bool {
	if end := strings.IndexFunc(query, func(r rune) bool { return !unicode.IsLetter(r) && r != '_' }); end >= 0 {
		query = query[:end]
	}
	return slices.ContainsFunc(keywords, func(keyword string) bool { return strings.EqualFold(query, keyword) })
}
