// Package layers tests the store inside applications that have a repository layer, GORM plugins
// and libraries that share its transactions.
package layers
