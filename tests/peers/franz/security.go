package main

import (
	"crypto/tls"
	"crypto/x509"
	"flag"
	"os"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"
)

var (
	caFile    = flag.String("ca", "", "use TLS, and trust this PEM file")
	keyFile   = flag.String("key", "", "a PEM file with the client's key and certificate")
	mechanism = flag.String("mechanism", "", "PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512")
	user      = flag.String("user", "", "the user to log in as")
	password  = flag.String("password", "", "its password")
)

func security() (options []kgo.Opt) {
	if *caFile != "" {
		authorities, err := os.ReadFile(*caFile)
		check(err)
		config := &tls.Config{RootCAs: x509.NewCertPool()}
		config.RootCAs.AppendCertsFromPEM(authorities)
		if *keyFile != "" {
			identity, err := tls.LoadX509KeyPair(*keyFile, *keyFile)
			check(err)
			config.Certificates = append(config.Certificates, identity)
		}
		options = append(options, kgo.DialTLSConfig(config))
	}
	if *mechanism != "" {
		options = append(options, kgo.SASL(map[string]sasl.Mechanism{
			"PLAIN":         plain.Auth{User: *user, Pass: *password}.AsMechanism(),
			"SCRAM-SHA-256": scram.Auth{User: *user, Pass: *password}.AsSha256Mechanism(),
			"SCRAM-SHA-512": scram.Auth{User: *user, Pass: *password}.AsSha512Mechanism(),
		}[*mechanism]))
	}
	return options
}
