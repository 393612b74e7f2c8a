# Mail is not HTTP, so the plugin must be given the password itself. It can reach only its two servers.
version: 1
plugins:
  mail:
    source: ./plugins/dsh-mail
    config: {user: ada@example.com, password: "${MAIL_PASSWORD}"}
    tools:
      mail_list: allow
      mail_read: allow
      mail_send: {action: ask, rate: 10/h}
    network: ["imap.example.com:993", "smtp.example.com:465"]
    secrets:
      MAIL_PASSWORD: {from_file: ./mail.secret, reveal: true}
