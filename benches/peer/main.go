// The benchmark's Go side: a go-nsq consumer that only waits, or an HTTP server that only answers.
package main

import (
	"flag"
	"io"
	"log"
	"net/http"
	"time"

	"github.com/nsqio/go-nsq"
)

func main() {
	serve := flag.String("serve", "", "serve HTTP here, with 500 on /fail and after 50 ms on /slow")
	nsqd := flag.String("nsqd", "", "consume from here")
	handlers := flag.Int("handlers", 1, "concurrent handlers")
	work := flag.Duration("work", 0, "how long each message takes")
	flag.Parse()

	if *serve != "" {
		log.Fatal(http.ListenAndServe(*serve, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/slow" {
				time.Sleep(50 * time.Millisecond)
			}
			if _, err := io.Copy(io.Discard, r.Body); err != nil || r.URL.Path == "/fail" {
				w.WriteHeader(http.StatusInternalServerError)
			}
		})))
	}

	config := nsq.NewConfig()
	config.MaxInFlight = 2500
	consumer, err := nsq.NewConsumer("in", "test.router", config)
	if err != nil {
		log.Fatal(err)
	}
	consumer.AddConcurrentHandlers(nsq.HandlerFunc(func(*nsq.Message) error {
		time.Sleep(*work)
		return nil
	}), *handlers)
	if err := consumer.ConnectToNSQD(*nsqd); err != nil {
		log.Fatal(err)
	}
	<-consumer.StopChan
}
