// A stock go-nsq consumer that prints each body. It knows nothing of nsqshard: point -nsqd at a
// member's handler.listen, or -lookupd at its admin address.
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/nsqio/go-nsq"
)

func main() {
	nsqd := flag.String("nsqd", "127.0.0.1:4250", "TCP address to dial")
	lookupd := flag.String("lookupd", "", "HTTP address to ask instead")
	topic := flag.String("topic", "orders", "topic")
	channel := flag.String("channel", "billing", "channel")
	concurrency := flag.Int("concurrency", 32, "messages handled at once")
	work := flag.Duration("work", 0, "how long each message takes")
	flag.Parse()

	config := nsq.NewConfig()
	config.MaxInFlight = *concurrency
	consumer, err := nsq.NewConsumer(*topic, *channel, config)
	if err != nil {
		log.Fatal(err)
	}
	consumer.AddConcurrentHandlers(nsq.HandlerFunc(func(message *nsq.Message) error {
		time.Sleep(*work)
		_, err := fmt.Printf("%s\n", message.Body)
		return err
	}), *concurrency)

	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGINT, syscall.SIGTERM)
	if *lookupd != "" {
		err = consumer.ConnectToNSQLookupd(*lookupd)
	} else {
		err = consumer.ConnectToNSQD(*nsqd)
	}
	if err != nil {
		log.Fatal(err)
	}
	<-stop
	consumer.Stop()
	<-consumer.StopChan
}
