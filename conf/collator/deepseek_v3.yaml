family: chat
